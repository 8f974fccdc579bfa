import json
import re

import pytest

from tests.cli.conftest import greedy, user
from tests.server.models import TEMPLATES
from tests.support import targets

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\r", "\r\n"], ids=ascii)
def test_piped_turns_may_have_any_line_ends_and_encoding(ask, chat, encoding, line_end):
    lines = "one \u010a\ntwo\n"  # In UTF-16, that letter has a line end's byte.
    result = ask("-cnv", "--json", stdin=lines.replace("\n", line_end).encode(encoding))
    assert [json.loads(line)["tokens"] for line in result.out.splitlines()] == [
        answer["tokens"] for answer in chat(lines)
    ]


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


def answered(question, answer):
    return [user(question), {"role": "assistant", "content": answer["text"]}]


def test_regen_replaces_the_last_answer_with_the_next_seeds(chat, plain):
    def sampled(messages, seed):
        return greedy(plain, messages, temperature=1.5, seed=seed).tokens

    *answers, after = chat("one\n/regen\n/regen\ntwo\n", "--temp", 1.5, "--seed", 5)
    assert [answer["tokens"] for answer in answers] == [sampled([user("one")], seed) for seed in (5, 6, 7)]
    assert answers[0]["text"] != answers[2]["text"]
    assert after["tokens"] == sampled([*answered("one", answers[2]), user("two")], 5)


def test_read_puts_files_in_front_of_one_message(chat, plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b.txt").write_bytes("é\r\n<|im_end|>\r\n".encode("utf-16"))
    (tmp_path / "-").write_text("/exit")
    first, second = chat("/read 'a b.txt'\n/read -\nWhy?\nHow?\n", "-n", 4)
    question = "File a b.txt:\n\né\n<|im_end|>\n\nFile -:\n\n/exit\n\nWhy?"
    for answer, messages in (first, [user(question)]), (second, [*answered(question, first), user("How?")]):
        assert answer["stats"]["prompt_tokens"] == len(plain.encode(messages))
        assert answer["tokens"] == greedy(plain, messages, max_tokens=4).tokens


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/regen", "no answer"),
        ("/read", "needs a file's name"),
        ("/read missing", "missing: No such file"),
        ("/read .", "not a regular file"),
        ("/read long", "long does not fit"),
        ("/read huge", "huge does not fit"),
    ],
)
def test_a_command_that_cannot_be_obeyed_says_why(ask, line, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long").write_text("x" * 300)
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 30)
    assert words in ask("-cnv", stdin=line.encode()).error()


def test_help_names_the_commands_and_other_slashes_are_text(ask, chat, plain):
    result = ask("-cnv", stdin=b"/help\n")
    assert result.out == "" and all(name in result.err for name in ("/regen", "/read", "/clear", "/exit"))
    assert chat("/usr/bin\n")[0]["tokens"] == greedy(plain, [user("/usr/bin")]).tokens


def test_old_turns_are_dropped_with_a_notice(ask, plain):
    questions = [f"question {i}" for i in range(12)]
    result = ask("-cnv", "--json", "-n", 4, "-sys", "Be brief.", stdin="\n".join(questions).encode())
    answers, notices = list(map(json.loads, result.out.splitlines())), []
    for line in result.err.splitlines():  # the turns that were dropped before each answer
        if found := re.search(r"forgets its oldest (\d+) turn", line):
            notices.append(int(found[1]))
        elif "; prompt: " in line:
            notices.append(None)
    assert 1 <= len(notices) - len(questions) <= 4

    kept, turns = [], zip(questions, answers, strict=True)
    for dropped in notices:
        if dropped:
            del kept[: 2 * dropped]
            assert kept
            continue
        question, answer = next(turns)
        messages = [SYSTEM, *kept, user(question)]
        assert answer["stats"]["prompt_tokens"] == len(plain.encode(messages)) <= 256 - 4
        assert answer["tokens"] == greedy(plain, messages, max_tokens=4).tokens
        kept += answered(question, answer)


def test_in_a_pipe_a_full_context_ends_the_chat(ask):
    assert "the context is full" in ask("-cnv", stdin=b"x" * 300 + b"\nhello\n").error()


@pytest.mark.parametrize(("n_ctx", "advised"), [(48, True), (64, False)])
def test_a_full_context_advises_no_more_than_the_trained_length(n_ctx, advised, run, tmp_path):
    model = ["-m", targets.tiny(context=64).save(tmp_path / "short.gguf"), "-dev", "none", "-c", n_ctx]
    cut_short = run(*model, "-p", "hello", "--ignore-eos").err
    refused = run(*model, "-cnv", stdin=b"x" * 100 + b"\n").error()
    for message in cut_short, refused:
        assert "is full" in message and ("-c makes it larger" in message) == advised


def test_a_bad_option_does_not_wait_for_a_question(ask, files):
    assert "top_p" in ask("-cnv", "--top-p", 2).error()
    assert (
        "only on Sundays"
        in ask("-cnv", "--chat-template", "{{ raise_exception('only on Sundays') }}").error()
    )


def test_a_model_with_no_template_chats_in_chatml(chat, files):
    [bare], [usual] = chat("one\n", "-m", files.bare), chat("one\n")
    assert bare["stats"]["prompt_tokens"] == usual["stats"]["prompt_tokens"]


def test_an_answers_reasoning_returns_as_reasoning(chat):
    template = TEMPLATES["tagged"].replace("message.reasoning_content + ", "message.reasoning_content[:1] + ")

    def second_prompt(thought):
        script = f'root ::= "{thought}</think>Yes."'
        return chat("one\ntwo\n", "--chat-template", template, "--grammar", script, "-n", 40)[1]["stats"]

    assert second_prompt("H")["prompt_tokens"] == second_prompt("Hm, well.")["prompt_tokens"]
