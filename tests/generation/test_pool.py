"""All slots share one pool of KV cache, and a reply's bits do not depend on how full it is."""

import ctypes
import gc
import random

import pytest

import pydflash
from tests.generation.expected import assert_same_drafts, paths_of
from tests.generation.plain import DEFAULTS, SEEDED
from tests.generation.rig import DRAFTER_ALONE, finish, random_prompt, target
from tests.support import targets
from tests.support.hooks import hooks, kernels, ticking_clock
from tests.support.tokenizer import EOS

# Each kind of the target's cache, and each kind of a drafter's.
PAIRS = [
    ("narrow llama", "dflash2"),
    ("narrow llama", "arctic"),
    ("narrow llama", "narrow hybrid"),
    ("narrow sliding", "mixed layers"),
    ("narrow hybrid", "window"),
    ("narrow hybrid", "mtp"),
    ("narrow sliding mellum", "mtp"),
]
WHOLE = {"logprobs": 1, "ignore_eos": True}


def load(rig, name, draft, ours=True, **options):
    """A short micro-batch makes a tiny model's window slide."""
    with kernels(ours):
        generator = _load(rig, name, draft, {"n_ubatch": 32, "max_tree_budget": 12} | options)
    assert generator.info.exact == ours
    return generator


def _load(rig, name, draft, options):
    if draft == "mtp":
        file = rig.folder / f"{name} with mtp.gguf"
        if not file.exists():
            targets.with_mtp_layer(target(name)).save(file)
        return rig.load(file, None, spec_type="draft-mtp", **options)
    if draft and draft.startswith("narrow"):
        return rig.load(name, rig.target_file(draft), spec_type="draft-simple", **options)
    return rig.load(name, draft, **options)


def run(generator):
    """Steps to the end, and gives the pool's usage after each step."""
    usages = []
    while generator.step():
        usages.append(generator.cache_usage)
    return usages


@pytest.mark.parametrize(
    ("options", "limit", "pool"),
    [
        ({"n_ctx": 300, "n_parallel": 4}, 300, 300),
        ({"n_ctx": 300, "n_parallel": 4, "n_ctx_per_slot": 100}, 100, 300),
        ({"n_ctx": 300, "n_parallel": 2, "n_ctx_per_slot": 100}, 100, 200),
        ({"n_ctx": 300, "n_parallel": 2, "n_ctx_per_slot": 900}, 300, 300),
        ({"n_ctx": "auto", "n_parallel": 3, "n_ctx_per_slot": 100}, 100, 300),
        ({"n_ctx": 0, "n_parallel": 3, "n_ctx_per_slot": 100}, 100, 300),
    ],
)
def test_the_lengths_of_the_pool_and_of_a_request(options, limit, pool, rig):
    generator = rig.load(**options)
    assert (generator.info.n_ctx, generator.info.n_ctx_pool) == (limit, pool)
    assert len(generator.generate([5] * (limit - 9), max_tokens=-1, ignore_eos=True).tokens) == 9


def test_a_pool_for_several_whole_contexts_gives_no_request_more_than_one(rig):
    trained = rig.load(n_ctx=0).info.n_ctx
    info = rig.load(n_ctx=3 * trained, n_parallel=4).info
    assert (info.n_ctx, info.n_ctx_pool) == (trained, 3 * trained)
    with pytest.warns(UserWarning, match="trained on"):
        assert rig.load(n_ctx=3 * trained, n_parallel=2).info.n_ctx == 3 * trained


@pytest.mark.parametrize("draft", ["dflash2", "narrow qwen3"])
def test_more_slots_take_no_more_cache(draft, rig):
    draft = rig.draft_folder(draft) if draft == "dflash2" else rig.target_file(draft)
    one, four = (
        pydflash.formats.fit(rig.target_file("llama"), draft, 2048, slots, device=rig.device).memory
        for slots in (1, 4)
    )
    for cache in "target cache", "draft cache":
        assert four[cache] < 1.25 * one[cache]


@pytest.mark.parametrize(("name", "draft"), PAIRS)
def test_a_prefix_is_read_once_and_stored_once(name, draft, rig):
    """The four prompts arrive together, and would take almost three times the pool."""
    generator = load(rig, name, draft, n_ctx=1000, n_parallel=4)
    prompts = [[*random_prompt(700), seed, *random_prompt(19, seed)] for seed in range(1, 5)]
    options = WHOLE | DRAFTER_ALONE | {"max_tokens": 12, "speculation": "chain"}
    requests = [generator.submit(prompt, **DEFAULTS | options) for prompt in prompts]
    usages = run(generator)
    drafts = [[paths_of(chunk.draft) for chunk in request.poll()] for request in requests]
    assert [request.result().stats.cached_tokens for request in requests] == [0, 700, 700, 700]
    assert generator.cache_usage.used_tokens == 700 + 4 * (20 + 11)
    assert not any(usage.waiting_requests or usage.preemptions for usage in usages)
    for prompt, request in zip(prompts, requests, strict=True):
        rig.plain(name, n_ctx=1000).check(request.result(), prompt, **options)
    alone = generator.stream(prompts[3], **DEFAULTS | options, cache_prompt=False)
    assert_same_drafts(drafts[3], [paths_of(chunk.draft) for chunk in alone], exact=rig.exact)


def test_the_choices_of_one_prompt_read_it_once(rig):
    generator, prompt = rig.load("hybrid", n_parallel=3), random_prompt(400)
    with hooks(on_prompt_chunk=(chunks := []).append):
        requests = [generator.submit(prompt, **DEFAULTS | SEEDED | {"seed": seed}) for seed in range(3)]
        finish(generator)
    assert sum(chunks) == 399
    for seed, request in enumerate(requests):
        rig.plain("hybrid").check(request.result(), prompt, **SEEDED | {"seed": seed})


@pytest.mark.parametrize("apart", [{"cache_salt": "another"}, {"cache_prompt": False}])
def test_a_request_that_may_not_share_neither_waits_nor_shares(apart, rig):
    generator, prompt = rig.load(n_ctx=1024, n_parallel=2), random_prompt(400)
    first, second = (generator.submit(prompt, max_tokens=1, **options) for options in ({}, apart))
    finish(generator)
    assert first.result().stats.cached_tokens == second.result().stats.cached_tokens == 0
    assert generator.cache_usage.used_tokens == 800


def test_a_request_goes_on_when_the_one_that_it_waits_for_hangs_up(rig):
    generator, prompt = rig.load(n_parallel=2, n_batch=64), random_prompt(450)
    leader, follower = (generator.submit(prompt, **DEFAULTS | WHOLE) for _ in range(2))
    generator.step()
    read = leader.progress.processed
    leader.cancel()
    finish(generator)
    assert follower.result().stats.cached_tokens == read > 0
    rig.plain().check(follower.result(), prompt, **WHOLE)


@pytest.mark.parametrize("ours", [True, False], ids=["ours", "ggml"])
@pytest.mark.parametrize("cache_prompt", [True, False])
@pytest.mark.parametrize("cache_ram", [0, 64])
def test_a_preempted_request_goes_on_from_host_memory_or_reads_its_text_again(
    cache_ram, cache_prompt, ours, rig
):
    with kernels(ours):
        generator = rig.load(n_ctx=200, n_parallel=2, cache_ram=cache_ram)
    prompts, options = [random_prompt(60, seed) for seed in (1, 2)], WHOLE | {"max_tokens": 100}
    with hooks(on_prompt_chunk=(chunks := []).append):
        outputs = generator.generate_batch(prompts, **DEFAULTS | options, cache_prompt=cache_prompt)
    assert generator.cache_usage.preemptions == 1
    assert (sum(chunks) <= 120) == bool(cache_ram)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output.stats.cached_tokens == 0
        rig.plain(ours=ours).check(output, prompt, **options)


def test_a_conversation_from_host_memory_shares_its_prefix_again(rig):
    generator, system = rig.load(n_parallel=2, cache_ram=64), [*random_prompt(300), EOS]
    chats = [[*system, *random_prompt(40, seed), EOS, 1] for seed in (1, 2, 3)]
    for chat in chats:
        generator.generate(chat, max_tokens=1)
    for chat in chats:
        assert rig.plain().compare(generator, [*chat, 2], max_tokens=1, **WHOLE).stats.cached_tokens > 340
        assert generator.cache_usage.used_tokens < len(system) + 2 * 50


def test_short_requests_do_not_starve_a_long_one(rig):
    generator, short = rig.load(n_ctx=200, n_parallel=3), []
    options = DEFAULTS | WHOLE | {"max_tokens": 8}
    short.append(generator.submit(random_prompt(30, 1), **options))
    long = generator.submit(random_prompt(190), **options)
    for seed in range(2, 30):
        short.append(generator.submit(random_prompt(30, seed), **options))
        generator.step()
    assert long.done
    assert sum(request.done for request in short) > 1


def test_a_request_that_shifts_its_context_for_ever_starves_no_other(rig):
    generator = rig.load(n_ctx=100, n_parallel=2)
    endless = generator.submit(random_prompt(60), **DEFAULTS | WHOLE | {"max_tokens": -1}, context_shift=True)
    other = generator.submit(prompt := random_prompt(70, 1), **DEFAULTS | WHOLE)
    for _ in range(200):
        generator.step()
    assert other.done and not endless.done
    rig.plain().check(other.result(), prompt, **WHOLE)


def test_a_drafters_window_is_not_worth_reading_a_long_prefix_again(rig):
    """The drafter would go back one window, and the target then to the checkpoint before that: the start."""
    generator = rig.load("narrow hybrid", "mixed layers", n_ctx=2048)
    system = [*random_prompt(1000), *random_prompt(200, 1), EOS]
    generator.generate([*system, *random_prompt(700, 2), EOS, 1], max_tokens=2)
    prompt = [*system, 7, 8, EOS, 1]
    output = rig.plain("narrow hybrid", n_ctx=2048).compare(generator, prompt, speculation="chain", **WHOLE)
    assert output.stats.cached_tokens == len(system)
    assert output.stats.drafted_tokens


class Agents:
    """Conversations that grow, are edited and hang up, over two system prompts."""

    def __init__(self, generator, plain, seed):
        self.generator, self.plain, self.random = generator, plain, random.Random(seed)
        self.systems = [self.message(length) for length in (30, 200)]
        self.chats = [self.new_chat() for _ in range(7)]
        self.running = {}
        self.checked = self.cached = 0

    def message(self, length):
        return [*random_prompt(length, self.random.getrandbits(30)), EOS]

    def new_chat(self):
        return [self.random.choice(self.systems)]

    def ask(self, agent):
        chat, pick = self.chats[agent], self.random.choice
        if self.random.random() < 0.25:
            del chat[self.random.randint(1, len(chat)) :]
        chat.append(self.message(self.random.randint(1, 50)))
        if sum(map(len, chat)) > self.generator.info.n_ctx - 120:
            chat[:] = [*self.new_chat(), self.message(5)]
        prompt = [token for message in chat for token in message] + [1, 2]
        options = WHOLE | pick([{}, SEEDED]) | {"max_tokens": pick([0, 3, 30, 110])}
        options |= pick([{}] * 6 + [{"cache_salt": "other"}, {"cache_prompt": False}])
        options |= pick([{}] * 7 + [{"prompt_logprobs": 0, "prompt_logprobs_start": len(prompt) - 3}])
        mode = pick(["off", "chain", "tree", "auto"] if self.generator.info.draft_sources else ["off"])
        request = self.generator.submit(prompt, **DEFAULTS | options, speculation=mode)
        self.running[agent] = request, prompt, options

    def step(self):
        for agent in range(len(self.chats)):
            if agent not in self.running and self.random.random() < 0.3:
                self.ask(agent)
        self.generator.step()
        assert self.generator.cache_usage.used_tokens <= self.generator.info.n_ctx_pool
        for agent, (request, prompt, options) in list(self.running.items()):
            if request.done:
                self.check(request.result(), prompt, options)
                self.chats[agent].append([1, 2, *request.result().tokens, EOS])
            elif self.random.random() < 0.004:
                request.cancel()
            else:
                continue
            del self.running[agent]

    def run(self, requests):
        """Until so many more have been checked, and some request has been preempted."""
        goal = self.checked + requests
        with ticking_clock():
            for _ in range(20_000):
                self.step()
                if self.checked >= goal and self.cached and self.generator.cache_usage.preemptions:
                    return
        pytest.fail(f"{self.checked} requests have ended, and the pool is at {self.generator.cache_usage}")

    def check(self, output, prompt, options):
        self.plain.check(output, prompt, **options)
        if self.generator.info.exact:
            assert output.prompt_logprobs == self.plain.generate(prompt, **options).prompt_logprobs
        self.checked += 1
        self.cached += output.stats.cached_tokens


def agents_on(rig, name, draft, ours, cache_ram, seed):
    generator = load(rig, name, draft, ours, n_ctx=450, n_parallel=4, cache_ram=cache_ram)
    return Agents(generator, rig.plain(name, ours=ours, slack=0 if ours else 1e-3), seed)


def heap_bytes():
    class Mallinfo(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    gc.collect()
    fields = mallinfo().fields
    return fields[4] + fields[7]  # mapped apart, and in use in the arenas


@pytest.mark.parametrize(("seed", "pair"), list(enumerate(PAIRS)))
def test_conversations_over_a_pool_that_is_too_small(seed, pair, rig):
    agents_on(rig, *pair, ours=True, cache_ram=[1, 0, 64][seed % 3], seed=seed).run(requests=20)


@pytest.mark.parametrize(("seed", "pair"), list(enumerate(PAIRS[3:6])))
def test_the_same_on_ggmls_kernels(seed, pair, rig):
    agents_on(rig, *pair, ours=False, cache_ram=64, seed=seed).run(requests=10)


def test_a_scattered_window_on_ggmls_kernels_outlasts_a_chunk_of_two_micro_batches(rig):
    """Two texts that are written together take turns in llama.cpp's ring of 256 cells.

    A third then moves on through the ring, so that for some length a micro-batch ends among those cells.
    """
    plain = rig.plain("narrow sliding", ours=False, slack=1e-3)
    options, first = WHOLE | {"max_tokens": 14, "speculation": "off"}, random_prompt(20, 1)
    for length in range(240, 290, 5):
        generator = load(rig, "narrow sliding", False, ours=False, n_ctx=400, n_parallel=2, ctx_checkpoints=0)
        with ticking_clock():
            reply = generator.generate_batch([random_prompt(20, 2), first], **DEFAULTS | options)[1]
            generator.generate(random_prompt(length, 3), max_tokens=1, speculation="off")
            output = plain.compare(generator, [*first, *reply.tokens, *random_prompt(40, 4)], **options)
        assert output.stats.cached_tokens == 33


@pytest.mark.slow
@pytest.mark.parametrize("ours", [True, False], ids=["ours", "ggml"])
@pytest.mark.parametrize("cache_ram", [0, 2])
@pytest.mark.parametrize("pair", PAIRS)
def test_memory_stays_flat_through_many_more_conversations(pair, cache_ram, ours, rig):
    if not ours and pair[1] == "narrow hybrid":
        pytest.skip("a recurrent model cannot draft on ggml's kernels")
    agents, used = agents_on(rig, *pair, ours, cache_ram, seed=10 + PAIRS.index(pair)), []
    for _ in range(4):
        agents.run(requests=50)
        agents.plain.forget()
        used.append(heap_bytes())
    assert used[3] < used[1] + (4 << 20)  # Conversations in host memory and checkpoints come and go.
