"""The chats that a target writes, a user's files, and the packing of batches."""

import json
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from pydflash.train import Settings
from pydflash.train.batches import Batch, Chat, training_batches
from pydflash.train.corpus import Author, run_scripts
from pydflash.train.openers import Opener, end_question
from pydflash.train.target import Target
from pydflash.train.user_text import encode_entries, read_entries
from tests.support import targets, tokenizer

THINKING = tokenizer.CHATML + "{% if not enable_thinking %}{{ '<think></think>' }}{% endif %}"


def generator_for(folder, template, n_ctx):
    """Its end token has large logits, so turns end now and then."""
    model = targets.tiny(hidden=64, layers=1, ffn=64)
    model.head[tokenizer.EOS] *= 8
    model.metadata["tokenizer.chat_template"] = template
    if template is None:
        del model.metadata["tokenizer.chat_template"]
    return Target(model.save(folder / "target.gguf"), "cpu", 1).generator(n_ctx, 4)


def written(generator, numbers, n_ctx, given=()):
    scripts = list(islice(Author(generator, n_ctx, 0, 100).scripts(given, None), max(numbers) + 1))
    chats = run_scripts([generator], (scripts[number](number) for number in numbers), lambda: False)
    return sorted(chats, key=lambda chat: chat.number)


def answers(generator, chat):
    borders = np.flatnonzero(np.diff(chat.in_answer)) + 1
    return [generator.detokenize(part) for part in np.split(chat.tokens, borders)[1::2]]


def test_the_target_writes_chats_in_its_template(tmp_path):
    generator = generator_for(tmp_path, THINKING, 400)
    chats = written(generator, range(16), 400)
    prompts = [generator.detokenize(chat.prompt) for chat in chats]
    assert all(prompt.startswith("<|im_start|>") for prompt in prompts)
    assert {prompt.rpartition("<|im_end|>")[2] for prompt in prompts} == {
        "\n<|im_start|>assistant\n",
        "\n<|im_start|>assistant\n<think></think>",
    }
    assert max(len(answers(generator, chat)) for chat in chats) > 1
    assert all(len(chat.tokens) <= 400 for chat in chats)

    chat = chats[5]
    greedy = generator.generate(chat.prompt, temperature=0, max_tokens=400 - len(chat.prompt))
    assert answers(generator, chat)[0] == generator.detokenize(greedy.tokens)
    assert written(generator, [5], 400)[0].tokens.tolist() == chat.tokens.tolist()


def test_several_generators_write_the_chats_that_one_does(tmp_path):
    first = generator_for(tmp_path, tokenizer.CHATML, 128)
    generators = [first, Target(tmp_path / "target.gguf", "cpu", 1).generator(128, 2)]
    scripts = islice(Author(first, 128, 0, 100).scripts([], None), 12)
    chats = run_scripts(generators, (script(number) for number, script in enumerate(scripts)), lambda: False)
    together = {chat.number: chat.tokens.tolist() for chat in chats}
    assert together == {chat.number: chat.tokens.tolist() for chat in written(first, range(12), 128)}


def test_some_chats_offer_tools(tmp_path, monkeypatch):
    monkeypatch.setattr("pydflash.train.openers._KINDS", {"tools": 1})
    monkeypatch.setattr("pydflash.train.corpus._ANSWER_LIMITS", [4])
    generator = generator_for(tmp_path, tokenizer.CHATML, 2048)
    assert '"parameters"' in generator.detokenize(written(generator, [0], 2048)[0].prompt)


@pytest.mark.parametrize(
    ("opening", "question", "rest", "added"),
    [
        ("Why", " is the sky blue?", "\n\nAir scatters blue light.\n\nThat is", ""),
        ("", "\n\nWhat is rain?", " \n\nRain is", ""),
        ("Compare", " these:\n\n1. Tea\n2. Milk", "\n\nTea has", ""),
        ('Summarize this:\n\n"', 'It rained."', "\n\nThe text", ""),
        ("Why", " does it fail?\n\n```c\nint a;\n\nint a;\n```", "\n\nIt declares", ""),
        ("Finish this:\n\n```python\ndef is_", "odd(n):\n\n    pass", "\n    retu", "\n```"),
        ("Write", " a sort.", "\n\n```py", ""),
        ("Tom has 3", " pens. Each costs 1.5 dollars!", " They weigh 2.5 gr", ""),
        ("请解释", "天为什么是蓝的。", "因为空", ""),
        ("Hello! I", " wonder and wonder and", "", ""),
    ],
)
def test_a_question_ends_before_the_target_answers_it(opening, question, rest, added):
    assert end_question(opening, question + rest) == opening + question + added


@pytest.mark.parametrize(
    ("template", "finish_reason", "kept"),
    [(tokenizer.CHATML, "length", False), (tokenizer.CHATML, "stop", True), (None, "length", True)],
)
def test_only_a_users_turn_that_runs_on_is_cut(tmp_path, monkeypatch, template, finish_reason, kept):
    monkeypatch.setattr("pydflash.train.corpus.draw_opener", lambda *_, **__: Opener("Why"))
    generator = generator_for(tmp_path, template, 400)
    script = next(Author(generator, 400, 0, 100).scripts([], None))(0)
    next(script)
    prompt, _ = script.send(SimpleNamespace(text=" is it wet?\n\nIt rain", finish_reason=finish_reason))
    assert "Why is it wet?" in generator.detokenize(prompt)
    assert ("It rain" in generator.detokenize(prompt)) == kept


def test_a_model_without_a_template_writes_plain_text(tmp_path):
    generator = generator_for(tmp_path, None, 128)
    chats = written(generator, range(6), 128)
    assert any(chat.has_anchor() for chat in chats)
    assert not any("<|im_start|>" in generator.detokenize(chat.prompt) for chat in chats)


def message(role, content):
    return {"role": role, "content": content}


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    return generator_for(tmp_path_factory.mktemp("corpus"), tokenizer.CHATML, 128)


def encoded(generator, folder, text, encoding="utf-8"):
    (folder / "chats.jsonl").write_bytes(text.encode(encoding))
    return encode_entries(read_entries(Settings(data=folder / "chats.jsonl")), generator.tokenizer, 128)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_assistants_turns_are_learned(generator, tmp_path, encoding):
    turns = [
        message("user", "a"),
        message("assistant", "One"),
        message("user", "b"),
        message("assistant", "Two"),
    ]
    lines = [json.dumps({"messages": turns}), "", json.dumps({"messages": turns[:3]}), ""]
    chat, prompt = encoded(generator, tmp_path, "\r\n".join(lines), encoding)
    assert answers(generator, chat) == ["One<|im_end|>\n", "Two<|im_end|>\n"]
    assert prompt == generator.encode(turns[:3])


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("{", "is not valid JSON"),
        ('{"prompt": "Hi"}', '"messages"'),
        ('{"messages": [{"from": "human"}]}', "has the role None"),
        ('{"messages": [{"role": "user", "content": 5}]}', "content"),
        ('{"messages": [{"role": "user", "content": "Hi"}], "tools": 5}', "tools"),
    ],
)
def test_a_bad_line_is_named_by_its_number(generator, tmp_path, line, problem):
    with pytest.raises(ValueError, match=rf"chats.jsonl, line 3\b.*{problem}"):
        encoded(generator, tmp_path, json.dumps({"messages": [message("user", "Hi")]}) + "\n\n" + line)


def test_chats_with_no_answer_in_the_context_are_counted(generator, tmp_path):
    lines = [
        json.dumps({"messages": [message("user", "x" * n), message("assistant", "Yes")]}) for n in (5, 500)
    ]
    with pytest.warns(UserWarning, match="1 of 2 .* line 2"):
        assert len(encoded(generator, tmp_path, "\n".join(lines))) == 1
    with pytest.raises(ValueError, match="1 of 1"):
        encoded(generator, tmp_path, lines[1])


def test_batches_take_every_chat_and_no_block_leaves_its_answer():
    chats = [Chat(n, np.full(n, n, np.int32), np.arange(n) >= 10) for n in (128, 20, 50, 90, 128, 64)]
    packed = list(islice(training_batches(chats, 128, [0]), 12))
    assert {chat.number for some in packed for chat in some} == {chat.number for chat in chats}
    for some in packed:
        batch = Batch(some, 128)
        places, inside = batch.blocks(batch.random_anchors(np.random.default_rng(0)), 8)
        assert inside.any() and (batch.positions[places[..., 0]][inside[..., 0]] >= 10).all()
        assert (np.diff(batch.positions[places])[inside] == 1).all()
