"""Requests that share a generator: batches, slots, streams, threads, failures and interrupts."""

import copy
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import pydflash
from tests.generation.expected import assert_same_drafts, paths_of
from tests.generation.plain import DEFAULTS, SEEDED
from tests.generation.rig import DRAFTER_ALONE, MODES, finish, random_prompt, rounds
from tests.support import scripted
from tests.support.hooks import hooks, kernels
from tests.support.tokenizer import VOCAB

PROMPTS = [random_prompt(length, seed=length) for length in (20, 1, 45, 7, 33)]
PROMPT = PROMPTS[0]


def modes_of(generator):
    return [mode for mode in MODES if mode != "tree" or not generator.info.tree_refusal]


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("narrow llama", "window"),
        ("narrow llama", "dspark rnn"),
        ("narrow qwen3", "arctic"),
        ("narrow sliding", "dflash"),
        ("narrow hybrid", "window"),
        ("narrow hybrid", "last layer"),
    ],
)
def test_slots_join_and_leave_with_the_text_and_drafts_of_a_lone_request(name, draft, rig):
    generator, alone = rig.load(name, draft, n_parallel=3, n_batch=32), rig.load(name, draft)
    asked = []
    for i, (prompt, mode) in enumerate(zip(PROMPTS * 2, itertools.cycle(modes_of(generator)))):
        options = {"speculation": mode, "tree_budget": 3 + i, "max_tokens": 4 + i % 4 * 3, "logprobs": 1}
        options |= {"temperature": 0.8, "seed": i} if i % 3 == 1 else {}
        options |= DRAFTER_ALONE
        asked.append((generator.submit(prompt, **DEFAULTS | options), prompt, options))
        generator.step()
    finish(generator)

    drafts, expected = [], []
    for request, prompt, options in asked:
        chunks = request.poll()
        rig.plain(name).check(request.result(), prompt, **options)
        # Beside a tree, a DSpark chain picks among the tree's candidates only.
        if options["speculation"] in (("tree",) if "dspark" in draft else ("chain", "tree")):
            text = [*prompt, *chunks[0].tokens]
            for chunk, (before, own) in zip(chunks[1:], rounds(alone, prompt, **options), strict=rig.exact):
                if text != before and not rig.exact:  # a near tie has parted the texts, or the rounds
                    break
                text += chunk.tokens
                drafts.append(paths_of(chunk.draft))
                expected.append(paths_of(own.draft))
    assert_same_drafts(drafts, expected, exact=rig.exact)


@pytest.mark.parametrize("draft", ["dflash2", "window"])
def test_drafts_that_begin_ahead_are_those_of_a_lone_request(draft, rig):
    """On a GPU, a batch's next drafts begin as a round ends. Slots then join, shift and are cancelled."""
    load = partial(rig.load, "narrow llama", draft, n_ctx=48)
    options = DEFAULTS | DRAFTER_ALONE | {"speculation": "tree", "tree_budget": 6, "max_tokens": 30}
    options |= {"context_shift": True, "cache_prompt": False}

    def drafts(request):
        return [paths_of(chunk.draft) for chunk in request.poll()[1:] if chunk.draft]

    with hooks(tiles=True):
        generator, alone = load(n_parallel=3), load()
        requests = [generator.submit(prompt, **options) for prompt in PROMPTS]
        for _ in range(4):
            generator.step()
        requests[1].cancel()
        finish(generator)
    for i in 0, 2, 3, 4:
        lone = alone.submit(PROMPTS[i], **options)
        finish(alone)
        assert_same_drafts(drafts(requests[i]), drafts(lone), exact=rig.exact)
        assert requests[i].result().tokens == lone.result().tokens


@pytest.mark.parametrize("name", ["llama", "sliding", "hybrid"])
@pytest.mark.parametrize("sampling", [{}, SEEDED], ids=["greedy", "seeded"])
def test_a_batch_in_every_mode(name, sampling, rig):
    plain, options = rig.plain(name), {"max_tokens": 12, "logprobs": 1} | sampling
    script = scripted.SideBranch(*(plain.text(prompt, **options) for prompt in PROMPTS), depths=(3,))
    generator = rig.load(name, script, n_parallel=3, max_tree_budget=8)
    for mode in modes_of(generator):
        outputs = generator.generate_batch(iter(PROMPTS), **DEFAULTS | options, speculation=mode)
        for prompt, output in zip(PROMPTS, outputs, strict=True):
            plain.check(output, prompt, **options)
    assert generator.generate_batch([]) == []
    with pytest.raises(TypeError, match="list of prompts"):
        generator.generate_batch("one prompt")


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("target", ["narrow llama", "narrow hybrid", "narrow sliding"])
def test_the_most_slots(rig, target, ours):
    with kernels(ours):
        generator = rig.load(target, "dflash2", n_parallel=256, n_ctx=16, max_tree_budget=0)
    prompts = [[token % 3 + 5, 9] for token in range(256)]
    outputs = generator.generate_batch(prompts, temperature=0, max_tokens=3, speculation="chain")
    for prompt, output in zip(prompts, outputs, strict=True):
        rig.plain(target, ours=ours).check(output, prompt, max_tokens=3)


def test_slots_advance_together_and_the_others_wait_in_order(rig):
    generator = rig.load(n_parallel=2)
    requests = [generator.submit(prompt, max_tokens=3, temperature=0) for prompt in PROMPTS[:3]]
    with pytest.raises(RuntimeError, match="not finished"):
        requests[0].result()
    progress = []
    while not requests[-1].done:
        generator.step()
        progress.append([len(request.poll()) for request in requests])
    assert progress == [[1, 1, 0]] * 3 + [[0, 0, 1]] * 3


def test_a_long_prompt_does_not_stall_a_running_request(rig):
    """Each pass has a row for it, and 7 for the prompt. The prompt's last 8 tokens join its first round."""
    generator = rig.load(n_parallel=2, n_batch=8)
    running = generator.submit(PROMPT[:5], **DEFAULTS, speculation="off")
    generator.step()
    late = generator.submit(random_prompt(64), max_tokens=1)
    while not late.done:
        generator.step()
    assert len(running.poll()) == 1 + (64 - 8) // 7 + 1


@pytest.mark.parametrize("name", ["narrow llama", "narrow hybrid"])
def test_cancelling_frees_a_slot_and_spares_the_others(name, rig):
    generator, options = rig.load(name, "dflash2", n_parallel=2), {"speculation": "chain", "max_tokens": 10}
    requests = [generator.submit(prompt, **DEFAULTS | options) for prompt in PROMPTS[:4]]
    generator.step(), generator.step()
    for request in requests[::2]:
        request.cancel()
    finish(generator)
    for request, prompt in zip(requests[1::2], PROMPTS[1::2], strict=True):
        request.cancel()  # too late to matter
        rig.plain(name).check(request.result(), prompt, **options)
    assert [len(request.poll()) for request in requests[::2]] == [2, 0]
    with pytest.raises(RuntimeError, match="cancelled"):
        requests[0].result()


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_an_abandoned_stream_frees_its_slot(taken, ending, rig):
    generator = rig.load()
    stream = generator.stream(PROMPT, ignore_eos=True)
    assert len(list(itertools.islice(stream, taken))) == taken
    if ending == "close":
        stream.close()
    else:
        del stream
    assert not generator.step()
    rig.plain().compare(generator, PROMPT)


@pytest.mark.parametrize("n_parallel", [1, 2])
def test_streams_read_in_turns(n_parallel, rig):
    generator = rig.load(n_parallel=n_parallel)
    streams = [generator.stream(prompt, **DEFAULTS) for prompt in PROMPTS[:2]]
    turns = list(zip(*streams, strict=True))
    assert [chunk.stats.tokens for turn in turns for chunk in turn] == sorted(2 * [*range(1, 25)])


def test_a_chunk_is_a_string_that_can_be_copied(rig):
    chunk = next(rig.plain().generator.stream(PROMPT, logit_bias={ord("x"): 100}))
    assert copy.deepcopy([chunk]) == [chunk] == ["x"]
    assert (type(chunk.text), chunk.tokens, chunk.draft) == (str, [ord("x")], None)


def test_threads_share_a_generator(rig):
    generator = rig.load("narrow llama", "dflash2", n_parallel=2)
    asked = [(prompt, {"speculation": mode}) for prompt, mode in zip(PROMPTS * 2, itertools.cycle(MODES))]
    common = {"max_tokens": 8, "tree_budget": 6}

    def work(prompt, options):
        next(generator.stream(prompt))
        return generator.generate(prompt, temperature=0, **common, **options)

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(work, *zip(*asked, strict=True)))
    for (prompt, _), output in zip(asked, outputs, strict=True):
        rig.plain("narrow llama").check(output, prompt, **common)


def test_closing_ends_another_threads_request(rig):
    drafting = threading.Event()
    generator = rig.load("llama", lambda *_: drafting.set() or [], n_ctx=1 << 15)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(generator.generate, PROMPT, ignore_eos=True, speculation="chain")
        assert drafting.wait(60)
        generator.close()
        with pytest.raises(RuntimeError, match=r"cancelled|closed"):
            answer.result()


def test_a_closed_generator_refuses_work(rig):
    with rig.load("llama", "dflash2") as generator:
        stream = generator.stream(PROMPT)
    generator.close()
    for call in lambda: generator.generate(PROMPT), lambda: generator.tokenize("x"), generator.step:
        with pytest.raises(RuntimeError, match="closed"):
            call()
    with pytest.raises(RuntimeError, match="cancelled"):
        next(stream)


@pytest.mark.parametrize(
    ("draft", "error", "named"),
    [
        (lambda *_: 1 / 0, ZeroDivisionError, "zero"),
        (lambda *_: [VOCAB], ValueError, f"drafted token.*{VOCAB}"),
        (lambda *_: [-1], ValueError, "drafted token.*-1"),
        (lambda *_: ["a"], TypeError, "drafted token"),
        (lambda *_: None, TypeError, "draft"),
        (lambda _, budget: [1] * (budget + 1), ValueError, "budget"),
        (lambda *_: ([1, 2], [-1]), ValueError, "2 tokens but 1 parents"),
        (lambda *_: ([1, 2], [-1, 1]), ValueError, "parent"),
    ],
    ids=["raises", "too high", "negative", "text", "none", "too long", "uneven", "own parent"],
)
def test_a_bad_draft_function_fails_its_request_alone(draft, error, named, rig):
    generator = rig.load("llama", draft, n_parallel=2)
    failing = generator.submit(PROMPT, speculation="tree")
    rig.plain().compare(generator, PROMPTS[2], speculation="off", max_tokens=4)
    assert len(failing.poll()) == 1
    for _ in range(2):
        with pytest.raises(error, match=named):
            failing.result()
    rig.plain().compare(generator, PROMPT, speculation="off", max_tokens=4)


def test_twin_nodes_in_a_tree(rig):
    script = scripted.Chain(rig.plain().text(PROMPT))

    def twins(tokens, budget):
        truth = script(tokens, 2)
        return [truth[0], *truth], [-1, -1, 1][: 1 + len(truth)]

    rig.plain().compare(rig.load("llama", twins), PROMPT, speculation="tree", max_tokens=3)


def test_a_draft_function_cannot_generate_with_its_own_generator(rig):
    generator = rig.load("llama", lambda tokens, _: generator.generate(tokens).tokens)
    with pytest.raises(RuntimeError, match="its own generator"):
        generator.generate(PROMPT, speculation="chain")
    generator.close()


def test_an_interrupt_in_a_draft_function_reaches_the_caller(rig):
    def interrupted(*_):
        raise KeyboardInterrupt

    generator = rig.load("llama", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generator.generate(PROMPT, speculation="chain")
    request = generator.submit(PROMPT, speculation="chain")
    with pytest.raises(KeyboardInterrupt):
        finish(generator)
    request.cancel()
    rig.plain().compare(generator, PROMPT, speculation="off")


def test_an_interrupt_anywhere_in_a_step_loses_nothing(rig):
    """Python raises Ctrl-C as a function starts or returns, so each of those places gets its turn."""
    generator, package = rig.load(n_parallel=2), pydflash.__path__[0]

    def interrupt_at(place):
        places = itertools.count()

        def profile(frame, event, _):
            counts = event in ("call", "c_return") and frame.f_code.co_filename.startswith(package)
            if counts and next(places) == place:
                raise KeyboardInterrupt

        return profile

    for place in itertools.count():
        requests = [generator.submit(prompt, temperature=0, max_tokens=2) for prompt in PROMPTS[:2]]
        try:
            sys.setprofile(interrupt_at(place))
            finish(generator)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        for _ in range(2):
            generator.step()
        for request, prompt in zip(requests, PROMPTS, strict=False):
            rig.plain().check(request.result(), prompt, max_tokens=2)
    assert place > 5


def test_a_request_knows_how_much_of_its_prompt_has_been_read(rig):
    generator, seen = rig.load(n_batch=8), []
    first, second = (generator.submit(random_prompt(length), max_tokens=2) for length in (24, 48))
    while not second.done:
        generator.step()
        seen.append([request.progress and request.progress[:3] for request in (first, second)])
    assert seen[0] == [(24, 0, 8), None]
    assert [(24, 0, 24), (48, 24, 32)] in seen and seen[-1][1] == (48, 24, 48)
