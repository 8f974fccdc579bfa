"""A token's logits have the same bits however its text came into the cache, and prompts hold nobody up."""

import itertools
from dataclasses import replace
from functools import cache

import pytest

import pydflash
from pydflash.bench import pairs
from tests.generation.expected import paths_of
from tests.generation.rig import DRAFTER_ALONE, finish
from tests.generation.rows import SAMPLED, Rows
from tests.generation.test_exact import model, tokens
from tests.support import scripted, targets
from tests.support.hooks import hooks, kernels
from tests.support.tokenizer import EOS

KINDS = ["dense", "sliding", "moe", "hybrid", "mtp"]
CACHE_TYPES = ["f16", "q8_0", "q4_0"]
PLAIN = SAMPLED | {"speculation": "off"}
CACHED = PLAIN | {"cache_prompt": True}


@cache
def quantised(kind):
    if kind == "mtp":
        return targets.with_mtp_layer(targets.tiny(targets.HYBRID, layers=2)).quantized("q8_0")
    return model(kind, "q4_K")


@pytest.fixture
def load(rig, tmp_path):
    def load(kind, draft=False, cache_type="f16", **options):
        file = tmp_path / f"{kind}.gguf"
        if not file.exists():
            quantised(kind).save(file)
        if kind == "mtp":
            draft, options = None, options | {"spec_type": "draft-mtp"}
        options = {"n_ctx": 1024, "cache_type_k": cache_type, "cache_type_v": cache_type} | options
        generator = rig.load(file, draft, **options)
        assert generator.info.exact, generator.info.inexact_reason
        return generator

    return load


def decoded(generator, length, seed=0):
    """A text whose tokens have each had a pass of their own."""
    first = tokens(1, seed)
    return first + generator.generate(first, **PLAIN, max_tokens=length - 1).tokens


def ask(generator, rows, prompt, **options):
    """Adds the logits after the prompt to those that `rows` has for it, and gives the cached tokens."""
    visits = rows.visits[tuple(prompt)]
    output = generator.generate(prompt, **CACHED | options, max_tokens=1)
    assert rows.visits[tuple(prompt)] == visits + 1 > 1
    return output.stats.cached_tokens


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_cut_of_a_prompt(kind, cache_type, load):
    """The text is longer than the window. Its second part is a chunk, or else rides with the first round."""
    generator = load(kind, cache_type=cache_type, ctx_checkpoints=0)
    with Rows() as rows:
        text = decoded(generator, 49)[:-1]
        for cut in range(len(text)):
            rows.case = f"a cut at {cut}"
            generator.generate(text[: cut + 1], **PLAIN, max_tokens=0)
            assert ask(generator, rows, text) == cut


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_chunks_of_any_width(kind, cache_type, load):
    """On a GPU, the last of these has passes of more than 256 rows."""
    with Rows() as rows:
        text = decoded(load(kind, cache_type=cache_type), 601)
        for n_batch, lengths in (2, [20]), (7, [60]), (65, [280]), (2048, [258, 600]):
            generator = load(kind, cache_type=cache_type, n_batch=n_batch)
            for length in lengths:
                rows.case = f"{length} tokens in chunks of {n_batch}"
                assert ask(generator, rows, text[:length], cache_prompt=False) == 0


@pytest.mark.parametrize("kind", KINDS)
def test_last_chunks_that_share_the_first_round(kind, load):
    """Only a GPU does that, so the CPU acts as one. The shortest prompt is a run-up in the same pass."""
    lengths = [17, 5, 45, 30]
    with Rows() as rows:
        texts = [decoded(load(kind), length + 6, seed) for seed, length in enumerate(lengths)]
        prompts = [text[:-6] for text in texts]
        with hooks(tiles=True):
            generator = load(kind, n_parallel=4)
            generator.generate([7], max_tokens=1)  # The first round of all has a pass of its own.
            for rows.case, chosen in ("alone", slice(2, 3)), ("together", slice(4)):
                outputs = generator.generate_batch(prompts[chosen], **SAMPLED, max_tokens=6)
                assert [output.tokens for output in outputs] == [text[-6:] for text in texts[chosen]]


@pytest.mark.parametrize("kind", KINDS)
def test_the_widest_pass(gpu, kind, load, device):
    """The first prompt shows that the device is quick enough for it."""
    narrow, wide = (load(kind, n_ctx=4608, n_batch=rows, n_ubatch=rows) for rows in (100, 2048))
    with Rows() as rows:
        for length in 1100, 4500 if device == gpu else 300:
            rows.case = "narrow"
            narrow.generate(tokens(length), **PLAIN, max_tokens=1)
            rows.case = "wide"
            ask(wide, rows, tokens(length), cache_prompt=False)


@pytest.mark.slow
def test_wide_passes_of_a_large_model_repeat_their_bits(gpu, tmp_path):
    """A race in the GEMM shows only when matrices of several types keep the whole GPU busy."""
    file = tmp_path / "large.gguf"
    pairs.write_target(file, replace(pairs.SHAPES["27b"], num_hidden_layers=8), "ud-q4_k_xl")
    with pydflash.Generator(file, False, device=gpu, n_ctx=8192) as generator:
        outputs = [generator.generate(tokens(8000), **PLAIN, max_tokens=1, logprobs=5) for _ in range(8)]
    assert [output.logprobs for output in outputs] == [outputs[0].logprobs] * 8


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_restored_caches(kind, cache_type, load):
    """Texts take turns in one slot. Their long answers move a window on, past its cache of 256 cells."""
    generator = load(kind, cache_type=cache_type, cache_ram=64, n_ubatch=64, max_tree_budget=16)
    with Rows() as rows:
        texts = [decoded(generator, 100, seed) for seed in range(3)]
        for text in texts:
            generator.generate(text[:70], **CACHED | {"seed": 1}, max_tokens=260)
        for length, text in itertools.product((80, 90), texts):
            rows.case = f"restored for {length}"
            assert ask(generator, rows, text[:length]) >= length - 18


@pytest.mark.parametrize("kind", ["sliding", "hybrid"])
def test_each_of_many_checkpoints(kind, load):
    """A GPU has only the newest few in pinned memory."""
    generator = load(kind, checkpoint_min_step=0, n_ubatch=16, max_tree_budget=8)
    prompt = [token for seed in range(20) for token in [*tokens(19, seed), EOS]]
    prompts = [prompt[: border + 3] for border in range(380, 60, -20)]
    with Rows() as rows:
        for part in prompts:
            generator.generate(part, **PLAIN, max_tokens=1)
        rows.case = "from a checkpoint"
        generator.generate(prompt, **PLAIN, max_tokens=1)
        for part in prompts:
            assert ask(generator, rows, part) >= len(part) - 3


@pytest.mark.parametrize("n_batch", [24, 2048])
@pytest.mark.parametrize("cache_type", CACHE_TYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_prompts_beside_other_slots(kind, cache_type, n_batch, load):
    """The first three share passes. The others' chunks ride with rounds."""
    lengths = [40, 25, 50, 150, 3, 70]
    with Rows() as rows:
        alone = load(kind, cache_type=cache_type)
        texts = [decoded(alone, length + 20, seed) for seed, length in enumerate(lengths)]
        rows.case = "a batch"
        generator = load(kind, scripted.RandomTree(*texts), cache_type, n_parallel=5, n_batch=n_batch)
        requests = []
        for text, length in zip(texts, lengths, strict=True):
            options = SAMPLED | {"speculation": "tree", "tree_budget": 5, "max_tokens": 20}
            requests.append(generator.submit(text[:length], **options))
            if len(requests) >= 3:
                generator.step()
                generator.step()
        finish(generator)
    assert [request.result().tokens for request in requests] == [text[-20:] for text in texts]


@pytest.mark.parametrize("kind", KINDS)
def test_later_chat_turns_have_the_log_probabilities_of_a_fresh_run(kind, load):
    """All settings are the defaults. As a template does, each turn drops the last opening and answer."""
    warm, fresh, chat = load(kind), load(kind), [*tokens(270), EOS]
    for turn in range(4):
        prompt, options = chat + tokens(5, seed=99), {"seed": turn, "max_tokens": 12, "logprobs": 5}
        output = warm.generate(prompt, **options)
        expected = fresh.generate(prompt, **options, cache_prompt=False, speculation="off")
        assert (output.tokens, output.logprobs) == (expected.tokens, expected.logprobs)
        assert output.stats.cached_tokens >= (260 if turn else 0)
        chat += [*output.tokens[3:], EOS, *tokens(30 * turn + 5, turn), EOS]


def test_an_mtp_layer_drafts_alike_after_any_chunks(load):
    """It takes the target's states of a narrow chunk from the host, and reads a wide one's in place."""
    options, found = SAMPLED | DRAFTER_ALONE | {"speculation": "tree", "tree_budget": 8, "max_tokens": 8}, []
    for n_batch in 9, 50, 2048:
        chunks = load("mtp", n_batch=n_batch).stream(tokens(300), **options)
        found.append([paths_of(chunk.draft) for chunk in chunks])
    assert len(found[0][1]) > 1
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(
    ("name", "ours", "token_seconds", "widths"),
    [
        ("llama", False, 0.001, [32, 256, 256]),
        ("llama", False, 0.01, [32, 48, 48]),
        ("llama", False, 1, [32, 16, 16]),
        ("hybrid", True, 0.005, [64, 96, 96]),
        ("hybrid", True, 1, [64, 64, 64]),
        ("llama", True, 1, [128, 128, 128]),
    ],
)
def test_chunks_are_sized_by_their_time(name, ours, token_seconds, widths, rig):
    """A step should take 0.5 s, but our kernels' passes can pause and stay wide. A GPU has its own clock."""
    with kernels(ours):
        generator, chunks = rig.load(name, device="cpu", n_ctx=1024), []
    with hooks(clock=lambda: token_seconds * sum(chunks), on_prompt_chunk=chunks.append):
        request = generator.submit(tokens(1000))
        for _ in widths:
            generator.step()
    assert (chunks, request.poll()) == (widths, [])


@pytest.mark.parametrize("event", ["nothing", "a new request", "a hang-up"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_slow_pass_pauses_and_keeps_its_bits(kind, event, load):
    """The clock makes each launch take a second, so a step runs one. The second pass is a third done."""
    generator, chunks = load(kind, device="cpu", n_parallel=2, n_ubatch=128, n_batch=64), []
    whole_passes = 2 if kind in ("hybrid", "mtp") else 1  # A pass over recurrent layers cannot be dropped.
    with Rows() as rows:
        text, short = decoded(generator, 200)[:-1], decoded(generator, 12, seed=1)[:-1]
        rows.case = event
        with hooks(clock=itertools.count(0.0).__next__, on_prompt_chunk=chunks.append):
            request, steps = generator.submit(text, **PLAIN, max_tokens=1), 0
            while not chunks:
                steps += bool(generator.step())
            assert steps > 6
            for _ in range(steps // 3):
                generator.step()
            if event == "a hang-up":
                request.cancel()
                assert not generator.step()
                assert ask(generator, rows, text) == 64 * whole_passes
            if event == "a new request":
                other = generator.submit(short, **PLAIN, max_tokens=1)
                generator.step()
                # The other kinds read it in a pass of its own, for a checkpoint, and that pauses too.
                assert other.done == (kind in ("dense", "moe"))
                while not other.done:
                    generator.step()
                readers = 2 if kind == "mtp" else 1  # An MTP layer reads each chunk too.
                assert chunks.count(64) == whole_passes * readers
            finish(generator)
        assert rows.visits[tuple(text)] == 2


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_short_request_ends_early_in_a_long_prompt(name, rig):
    """A prompt's token takes 1 ms, and a decoded one 4 ms. Both requests go on in each step."""
    generator, chunks, decoded = rig.load(name, device="cpu", n_parallel=2, n_ctx=2048), [], []
    with hooks(
        clock=lambda: (sum(chunks) + 4 * len(decoded)) / 1000,
        on_prompt_chunk=chunks.append,
        on_logits=lambda text, _: decoded.append(text),
    ):
        long = generator.submit(tokens(2000))
        generator.step()
        short = generator.submit(tokens(30, seed=1), **PLAIN, max_tokens=24)
        while not any(chunk.finish_reason for chunk in short.poll()):
            generator.step()
    assert not long.poll()
    assert 64 + 23 * 8 <= sum(chunks) < 500


def test_passes_with_prompts_do_not_teach_auto_that_drafts_are_slow(rig):
    text, now, row_seconds = tokens(9) + [7] * 1000, [0.0], [0.01]
    generator = rig.load(
        "llama", scripted.Chain(text), n_ctx=1024, n_parallel=2, n_batch=32, max_tree_budget=7
    )

    def drafted_in_a_step():
        first = [True]

        def verify_row(*_):
            now[0] += 1 if first and first.pop() else row_seconds[0]

        with hooks(clock=lambda: now[0], on_logits=verify_row):
            generator.step()
        return sum(len(chunk.tokens) - 1 for chunk in request.poll())

    request = generator.submit(text[:9], logit_bias={7: 1000}, temperature=0, lookup_max=0, max_tokens=900)
    assert [drafted_in_a_step() for _ in range(20)][-1] == 7
    long, row_seconds[0] = generator.submit(tokens(1000, seed=1), max_tokens=1), 50
    assert [drafted_in_a_step() for _ in range(20)] == [7] * 20
    assert not long.poll()


@pytest.mark.parametrize("name", ["llama", "hybrid", "sliding"])
def test_a_request_for_no_tokens_fills_the_cache(name, rig):
    generator, prompt = rig.load(name, "dflash2"), tokens(300)
    output = generator.generate(prompt, max_tokens=0)
    assert (output.tokens, output.finish_reason, output.stats.prompt_tokens) == ([], "length", 300)
    assert rig.plain(name).compare(generator, prompt).stats.cached_tokens == 299
