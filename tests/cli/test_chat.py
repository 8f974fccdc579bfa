import json

import pytest

from tests.cli.conftest import greedy, user

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def chat(ask):
    def chat(lines, *words):
        result = ask("-cnv", "--json", *words, stdin=lines.encode())
        assert result.status == 0
        return [json.loads(line) for line in result.out.splitlines()]

    return chat


def test_a_turn_sees_the_earlier_ones_and_reuses_their_cache(chat, plain):
    first, second = chat("\ufeffone\r\n\ntwo\\\nlines\n", "-sys", "Be brief.")
    assert first["tokens"] == greedy(plain, [SYSTEM, user("one")]).tokens
    history = [SYSTEM, user("one"), {"role": "assistant", "content": first["text"]}, user("two\nlines")]
    assert second["tokens"] == greedy(plain, history).tokens
    assert second["stats"]["cached_tokens"] >= first["stats"]["prompt_tokens"]


def test_clear_keeps_only_the_system_prompt_and_exit_ends(chat):
    first, again = chat("one\n/clear\none\n/exit\ntwo\n", "-sys", "Be brief.")
    assert (again["tokens"], again["stats"]["prompt_tokens"]) == (
        first["tokens"],
        first["stats"]["prompt_tokens"],
    )


def test_a_prompt_is_the_first_turn(chat):
    def texts(*words):
        return [answer["text"] for answer in chat(*words)]

    first, second = texts("one\ntwo")
    assert texts("two", "-p", "one") == [first, second]
    assert texts("two", "-p", "one", "-st") == texts("one\ntwo", "-st") == [first]


def test_in_a_pipe_a_full_context_ends_the_chat(ask):
    assert "the context is full" in ask("-cnv", stdin=b"x" * 300 + b"\nhello\n").error()


def test_a_bad_option_does_not_wait_for_a_question(ask, files):
    assert "top_p" in ask("-cnv", "--top-p", 2).error()
    assert "no chat template" in ask("-cnv", "-m", files.bare).error()
