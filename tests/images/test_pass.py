"""An image's rows in the target's pass: against llama.cpp, in every mode, and in the caches."""

import numpy as np
import pytest

from tests.generation.rig import finish
from tests.images.conftest import GREEDY, PAIRS
from tests.server.servers import llama_server
from tests.support import targets
from tests.support.hooks import hooks
from tests.support.vision import asking, picture

WIDE, TALL, OTHER = picture(0), picture(1, (48, 96)), picture(2)
CHAT = [asking("Compare", WIDE, "with this:", TALL, "What differs between the two of them?")]
ANEW = GREEDY | {"cache_prompt": False}


def logprobs(output):
    return [[value for _, value in token.top] for token in output.logprobs]


def scores_like(generator, chat, tokens, expected, tolerance):
    """Scoring another engine's tokens compares every one of them, even after a near tie."""
    ours = generator.score(chat, tokens)
    np.testing.assert_allclose([token.logprob for token in ours.logprobs], expected, atol=tolerance)


@pytest.mark.parametrize("name", PAIRS)
def test_our_pass_agrees_with_llama_cpps(models, device, name):
    ours, theirs = models.load(name, device=device), models.load(name, False, ours=False, device=device)
    assert ours.info.exact and not theirs.info.exact
    expected = theirs.generate(CHAT, **GREEDY)
    values = [token.logprob for token in expected.logprobs]
    scores_like(ours, CHAT, expected.tokens, values, 2e-3 if device == "cpu" else 0.1)
    other = ours.score(
        [asking("Compare", OTHER, "with this:", TALL, CHAT[0]["content"][-1]["text"])], expected.tokens
    )
    assert np.abs(np.subtract([token.logprob for token in other.logprobs], values)).max() > 0.01


@pytest.mark.parametrize("name", PAIRS)
def test_llama_server_agrees(models, stock, tmp_path, name):
    target, projector = models.files(name)
    flags = "-m", target, "--mmproj", projector, "-c", 768, "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    with llama_server(stock, tmp_path / "log", *flags, "-dev", "none", "--no-mmproj-offload") as server:
        # It gives no log-probability for a token that ends inside a character.
        fields = {"temperature": 0, "max_tokens": 12, "grammar": "root ::= [a-z]{99}"}
        reply = server.post("/v1/chat/completions", messages=CHAT, logprobs=True, top_logprobs=1, **fields)
    entries = reply["choices"][0]["logprobs"]["content"]
    for ours in True, False:
        generator = models.load(name, False, ours=ours, flash_attn=None if ours else False)
        assert len(generator.encode(CHAT)) == reply["usage"]["prompt_tokens"]
        scores_like(
            generator, CHAT, [own["id"] for own in entries], [own["logprob"] for own in entries], 0.01
        )


@pytest.mark.parametrize("name", ["qwen3vl", "hybrid", "gemma3"])
def test_trees_chains_batches_and_chunks_give_the_same_bits(models, device, name):
    expected = models.load(name, False, device=device).generate(CHAT, **GREEDY)

    def draft(tokens, budget):
        """Each right token has a wrong sibling."""
        right = expected.tokens[len(tokens) - expected.stats.prompt_tokens :][: min(3, budget // 2)]
        nodes = [node for token in right for node in (token, (token + 1) % 256)]
        return nodes, [-1, -1, 0, 0, 2, 2][: len(nodes)]

    generator = models.load(name, draft, device=device, n_parallel=2, n_batch=24)
    tree = generator.generate(CHAT, **ANEW, speculation="tree")
    assert (tree.tokens, tree.logprobs) == (expected.tokens, expected.logprobs)
    assert tree.stats.tokens_per_round > 3

    beside = generator.submit("A text", max_tokens=200, ignore_eos=True, speculation="off")
    generator.step()
    riding = generator.submit(CHAT, **ANEW, speculation="chain")
    while not riding.done:
        generator.step()
    assert not beside.done and riding.result().logprobs == expected.logprobs


@pytest.mark.parametrize(("name", "kind"), [("qwen3vl", "dflash2"), ("hybrid", "mtp"), ("gemma3", "simple")])
def test_drafters_go_on_after_an_image(models, device, name, kind):
    small = targets.tiny(layers=1).save(models.folder / "small.gguf")
    generator = models.load(
        name, {"dflash2": models.drafter(), "mtp": None, "simple": small}[kind], device=device
    )
    expected = generator.generate(CHAT, **ANEW, speculation="off")
    for cache_prompt in False, True:
        output = generator.generate(CHAT, **GREEDY, speculation="tree", cache_prompt=cache_prompt)
        assert output.logprobs == expected.logprobs and output.stats.sources[kind].drafted_tokens > 20


@pytest.mark.parametrize("ours", [True, False], ids=["fused", "ggml"])
@pytest.mark.parametrize("name", ["qwen3vl", "hybrid", "tiled", "gemma3"])
def test_the_prompt_cache_knows_an_image_by_its_hash(models, name, ours):
    generator = models.load(name, False, ours=ours, cache_ram=64)
    fresh = models.load(name, False, ours=ours)

    def ask(*messages):
        output = generator.generate(list(messages), **GREEDY)
        np.testing.assert_allclose(
            logprobs(output), logprobs(fresh.generate(list(messages), **ANEW)), atol=0 if ours else 2e-3
        )
        return output.stats

    first = ask(question := asking(WIDE, "What is in this picture?"))
    assert (first.encoded_images, first.cached_tokens) == (1, 0)
    answer = {"role": "assistant", "content": "Boxes."}
    second = ask(question, answer, asking("And here?", TALL, "Tell me."))
    assert second.encoded_images == 1 and second.cached_tokens >= first.prompt_tokens - 16

    # The tokens are the same, and only the pixels differ.
    other = ask(asking(OTHER, "What is in this picture?"))
    assert other.encoded_images == 1 and other.cached_tokens <= generator.encode([question]).index(-1)
    from_host_memory = ask(question, answer, asking("And here?", TALL, "Why?"))
    assert from_host_memory.encoded_images == 0 and from_host_memory.cached_tokens >= first.prompt_tokens - 16
    assert ask(asking("A new text comes first.", WIDE, "Well?")).encoded_images == 0


@pytest.mark.parametrize("name", ["qwen3vl", "gemma3"])
def test_a_saved_conversation_keeps_its_images_rows(models, name, tmp_path):
    first, second, other = (models.load(name, False, **own) for own in ({}, {}, {"cache_type_k": "f16"}))
    first.save_conversation(CHAT, tmp_path / "chat")
    assert second.restore_conversation(tmp_path / "chat").read_tokens == 0
    output = second.generate(CHAT, **GREEDY)
    assert output.stats.encoded_images == 0
    assert output.logprobs == first.generate(CHAT, **ANEW).logprobs
    assert other.restore_conversation(tmp_path / "chat").tokens == first.encode(CHAT).index(-1)


@pytest.mark.parametrize("cache_ram", [0, 64])
def test_a_request_with_images_goes_on_after_a_preemption(models, cache_ram):
    chats, options = [CHAT, [asking(OTHER, "And this?")]], GREEDY | {"max_tokens": 150}
    alone = models.load("qwen3vl", False)
    prompts = sum(len(alone.encode(chat)) for chat in chats)
    generator = models.load("qwen3vl", False, n_ctx=prompts + 160, n_parallel=2, cache_ram=cache_ram)
    outputs = generator.generate_batch(chats, **options)
    assert generator.cache_usage.preemptions
    assert [own.logprobs for own in outputs] == [alone.generate(chat, **options).logprobs for chat in chats]


def test_embeddings_are_shared_only_as_the_prompt_cache_is(models):
    generator = models.load("tiled", False, n_parallel=2)
    chat = [asking(WIDE, "?")]
    assert sum(own.stats.encoded_images for own in generator.generate_batch([chat] * 2, max_tokens=1)) == 1
    for options in {"cache_salt": "another client"}, {"cache_prompt": False}:
        assert generator.generate(chat, max_tokens=1, **options).stats.encoded_images == 1


@pytest.mark.parametrize("ours", [True, False], ids=["fused", "ggml"])
def test_a_request_that_ends_inside_an_image_leaves_a_sound_cache(models, ours):
    generator = models.load("qwen3vl", False, ours=ours, n_batch=16)
    expected = generator.generate(CHAT, **ANEW, cache_salt="apart")
    request, start = generator.submit(CHAT), generator.encode(CHAT).index(-1)
    while not request.progress or request.progress.processed <= start:
        generator.step()
    assert generator.encode(CHAT)[request.progress.processed] == -1
    request.cancel()
    output = generator.generate(CHAT, **GREEDY)
    assert output.stats.cached_tokens == start
    np.testing.assert_allclose(logprobs(output), logprobs(expected), atol=0 if ours else 2e-3)


def test_rows_that_see_each_other_are_read_in_one_pass(models):
    generator, chunks = models.load("gemma3", False, n_batch=32, n_ubatch=32), []
    with hooks(on_prompt_chunk=chunks.append):
        generator.generate(CHAT, max_tokens=1)
    assert [rows for rows in chunks if rows > 32] == [144, 144]


def test_a_projector_changes_no_bit_of_a_text(models, device):
    seeing, blind = (models.load("qwen3vl", False, device=device, **own) for own in ({}, {"mmproj": False}))
    seeing.generate(CHAT, max_tokens=1)
    assert blind.info.exact
    assert seeing.generate("A text", **GREEDY).logprobs == blind.generate("A text", **GREEDY).logprobs


def test_a_shift_of_the_context_keeps_the_images(models):
    generator = models.load("qwen3vl", False, n_ctx=160)
    chat = [asking(WIDE, "Say what this picture shows, and go on for ever.")]
    prompt = generator.encode(chat)
    end, room = len(prompt) - prompt[::-1].index(-1), 160 - len(prompt)
    shifted = generator.generate(chat, **GREEDY | {"max_tokens": room + 4}, context_shift=True, n_discard=8)
    kept = prompt + shifted.tokens[:room]
    del kept[end : end + 8]
    assert generator.generate(kept, **ANEW | {"max_tokens": 4}).logprobs == shifted.logprobs[room:]


def test_penalties_count_no_row_of_an_image(generator):
    chat = [asking(WIDE, "?")]
    space = generator.tokenize(" ")[0]  # which stands for an image's rows in this vocabulary
    assert space not in generator.encode(chat)
    options = {"max_tokens": 1, "temperature": 0, "logit_bias": {space: 50}, "frequency_penalty": 10}
    assert generator.generate(chat, **options).tokens == [space]


def test_tokens_without_their_images_are_refused(generator):
    tokens = generator.encode(CHAT)
    with pytest.raises(ValueError, match="no image"):
        generator.generate(list(tokens))
    del tokens[tokens.index(-1)]
    with pytest.raises(ValueError, match="lacks the tokens of image 0"):
        generator.generate(tokens)
    with pytest.raises(ValueError, match="an image has no log-probabilities"):
        generator.score(CHAT)
    finish(generator)
