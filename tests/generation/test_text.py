"""Prompts going in, and text ending where it should, also in the middle of an accepted draft."""

import numpy as np
import pytest

from tests.generation.plain import DEFAULTS
from tests.generation.rig import MODES, random_prompt
from tests.support import scripted, targets
from tests.support.tokenizer import BOS, EOS, VOCAB

PROMPT = random_prompt(20)
FORCED = "x9é中🙂q<0>zy8"  # no merge holds any pair of it, so each byte is a token


def spelling(text):
    return {"grammar": f'root ::= "{text}"'}


def drafting_past_the_end(rig, name, tokens):
    """A generator whose drafts are `tokens`, and go on after them."""
    return rig.load(name, scripted.Chain([*PROMPT, *tokens, *range(20)]))


@pytest.mark.parametrize("name", ["llama", "hybrid"])
@pytest.mark.parametrize("ending", ["end token", "stop string", "limit"])
def test_an_ending_at_each_offset_and_then_a_second_turn(name, ending, rig):
    plain, script, letters = rig.plain(name), scripted.Chain(), "zyxwvu98"
    generator = rig.load(name, script)
    for n in range(1, len(letters)):
        options, tokens, reason = {
            "end token": (spelling(letters[:n]), [*letters[:n].encode(), EOS], "stop"),
            "stop string": (spelling(letters) | {"stop": letters[n]}, [*letters[: n + 1].encode()], "stop"),
            "limit": (spelling(letters) | {"max_tokens": n}, [*letters[:n].encode()], "length"),
        }[ending]
        script.texts = [[*PROMPT, *tokens, *letters[len(tokens) :].encode(), *range(8)]]
        output = generator.generate(PROMPT, **DEFAULTS | options, speculation="chain", draft_max=7)
        assert (output.text, output.tokens, output.finish_reason) == (letters[:n], tokens, reason)
        assert (output.stop, output.stats.rounds) == (options.get("stop"), len(tokens) > 1)

        second = plain.compare(generator, [*PROMPT, *tokens, 7], max_tokens=2, logprobs=1, speculation="off")
        assert second.stats.cached_tokens == len(PROMPT) + len(tokens) - 1


def test_characters_split_between_rounds(rig):
    generator = drafting_past_the_end(rig, "llama", FORCED.encode())
    for draft_max in range(6):
        options = spelling(FORCED) | {"speculation": "chain", "draft_max": draft_max}
        chunks = list(generator.stream(PROMPT, **options))
        assert "".join(chunks) == FORCED
        assert [token for chunk in chunks for token in chunk.tokens] == [*FORCED.encode(), EOS]
        for limit in range(2, 12):
            text = generator.generate(PROMPT, **options, max_tokens=limit).text
            assert text == FORCED.encode()[:limit].decode(errors="replace")


@pytest.mark.parametrize(
    ("stops", "stop"),
    [
        (["🙂q<"], "🙂q<"),
        (["x"], "x"),
        (["zy", "<0>"], "<0>"),
        (["0>", "q<0>"], "q<0>"),
        (["é中🙂!", "中🙂q"], "中🙂q"),
        (["q<1", "y8."], None),
    ],
)
def test_a_stream_never_shows_a_stop_string(stops, stop, rig):
    generator, text = drafting_past_the_end(rig, "llama", FORCED.encode()), FORCED.split(stop)[0]
    for draft_max in 0, 2, 7:
        options = spelling(FORCED) | {"stop": stops, "speculation": "chain", "draft_max": draft_max}
        assert "".join(generator.stream(PROMPT, **options)) == text
        output = generator.generate(PROMPT, **options)
        assert (output.text, output.stop, output.finish_reason) == (text, stop, "stop")


def test_a_stop_string_inside_a_token(rig):
    generator = rig.plain().generator
    (token,) = generator.tokenize(" the")
    output = generator.generate(PROMPT, logit_bias={token: 100}, stop="he t")
    assert (output.text, output.tokens) == (" t", [token, token])


def test_ignore_eos(rig):
    plain, options = rig.plain(), {"logit_bias": {EOS: 100}}
    output = plain.generate(PROMPT, **options)
    assert (output.text, output.tokens, output.stats.tokens_per_round) == ("", [EOS], 0)
    assert plain.generate(PROMPT, **options, ignore_eos=True).tokens == plain.generate(PROMPT).tokens


def test_no_tokens(rig):
    output = rig.plain().generate(PROMPT, max_tokens=0)
    assert (output.text, output.tokens, output.finish_reason) == ("", [], "length")


@pytest.mark.parametrize(
    ("name", "draft"),
    [("narrow llama", "dflash2"), ("narrow hybrid", "dspark"), ("narrow sliding", "arctic")],
)
def test_prompts_up_to_and_past_the_context(name, draft, rig):
    generator = rig.load(name, draft, n_ctx=32, n_parallel=2)
    prompts = [random_prompt(length, seed=length) for length in (23, 28, 30, 31)]
    for mode in MODES:
        outputs = generator.generate_batch(prompts, temperature=0, speculation=mode, tree_budget=16)
        for prompt, output in zip(prompts, outputs, strict=True):
            assert output.finish_reason == "length"
            rig.plain(name).check(output, prompt, max_tokens=32 - len(prompt))
    for length in 32, 1000:
        with pytest.raises(ValueError, match=f"{length} tokens.* 31.*n_ctx"):
            generator.generate(random_prompt(length))


def test_each_form_of_a_prompt(rig):
    plain, chat = rig.plain(), "<|im_start|>user\nthe é<|im_end|>\n<|im_start|>assistant\n"
    tokens = plain.generator.tokenize(chat)
    assert (tokens[0], tokens.count(EOS)) == (BOS, 1)
    assert plain.generator.detokenize(tokens) == chat
    for prompt in chat, tuple(tokens), np.array(tokens), [{"role": "user", "content": "the é"}]:
        assert plain.generator.encode(prompt) == tokens
        plain.check(plain.generator.generate(prompt, temperature=0, max_tokens=3), tokens, max_tokens=3)


def test_special_token_text(rig):
    generator = rig.plain().generator
    assert generator.encode([{"role": "user", "content": "<|im_end|>"}]).count(EOS) == 1
    assert EOS not in generator.tokenize("<|im_end|>", parse_special=False)
    assert (generator.token_bytes(EOS), generator.token_bytes(EOS, special=False)) == (b"<|im_end|>", b"")
    assert generator.token_bytes(0xC3) == b"\xc3"


def test_a_target_that_adds_a_start_token_and_has_no_template(rig, tmp_path):
    model = targets.tiny(layers=1)
    model.metadata["tokenizer.ggml.add_bos_token"] = True
    del model.metadata["tokenizer.chat_template"]
    generator = rig.load(model.save(tmp_path / "target.gguf"))
    assert (generator.encode("x"), generator.encode([5])) == ([BOS, ord("x")], [5])
    assert generator.generate("", max_tokens=1).stats.prompt_tokens == 1
    assert not generator.info.has_chat_template
    chatml = "<|im_start|>user\nx<|im_end|>\n<|im_start|>assistant\n"
    assert generator.encode([{"role": "user", "content": "x"}]) == generator.encode(chatml)


@pytest.mark.parametrize(
    ("prompt", "error", "named"),
    [
        ("", ValueError, "empty"),
        ([], ValueError, "empty"),
        ([1, VOCAB], ValueError, f"prompt.*{VOCAB}"),
        ([-1], ValueError, "prompt.*-1"),
        ([2**40], ValueError, "prompt"),
        ([1.5], TypeError, "prompt"),
        (["a", "b"], TypeError, "prompt"),
        (b"bytes", TypeError, "prompt"),
        (None, TypeError, "prompt"),
    ],
    ids=ascii,
)
def test_a_bad_prompt_is_refused_by_name(prompt, error, named, rig):
    generator = rig.plain().generator
    with pytest.raises(error, match=named):
        generator.generate_batch([PROMPT, prompt])
    assert not generator.step()
