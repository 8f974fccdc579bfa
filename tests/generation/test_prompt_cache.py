"""A warm generator gives the text and the drafts of a cold one, and reads less."""

import pytest

from tests.generation.expected import assert_same_drafts, paths_of
from tests.generation.plain import DEFAULTS
from tests.generation.rig import DRAFTER_ALONE, finish, random_prompt, target
from tests.support import scripted, targets
from tests.support.hooks import hooks
from tests.support.tokenizer import EOS

PAIRS = [
    ("narrow llama", "window"),
    ("narrow llama", "last layer"),
    ("narrow llama", "arctic"),
    ("narrow qwen3", "dspark"),
    ("narrow sliding", "mixed layers"),
    ("narrow hybrid", "window"),
]


class Turns:
    """Asks one generator again and again, and a second one from nothing each time."""

    def __init__(self, rig, name, draft, **options):
        self.warm, self.cold = (rig.load(name, draft, **options) for _ in range(2))
        self.rig, self.plain = rig, rig.plain(name, ours=self.warm.info.exact)
        self.mode = "chain" if self.warm.info.tree_refusal else "tree"

    def ask(self, prompt, **options):
        """How many tokens were cached, and the text."""
        options = {"speculation": self.mode, "tree_budget": 8, "max_tokens": 6, "logprobs": 1} | options
        options |= DRAFTER_ALONE
        request = self.warm.submit(prompt, **DEFAULTS | options)
        finish(self.warm)
        drafts, output = [paths_of(chunk.draft) for chunk in request.poll()][:4], request.result()
        if self.plain.check(output, prompt, **options) and options["speculation"] != "off":
            chunks = self.cold.stream(prompt, **DEFAULTS | options | {"cache_prompt": False})
            expected = [paths_of(next(chunks).draft) for _ in drafts]
            if self.rig.exact:
                assert_same_drafts(drafts, expected, exact=True)
            else:
                self.compared.append((drafts[1], expected[1]))
        return output.stats.cached_tokens, prompt + output.tokens

    def __enter__(self):
        self.compared = []
        return self

    def __exit__(self, error, *_):
        if self.compared and not error:
            assert_same_drafts(*zip(*self.compared, strict=True), exact=False)


@pytest.mark.parametrize(("name", "draft"), PAIRS)
def test_a_conversation(name, draft, rig):
    with Turns(rig, name, draft) as turns:
        cached, text = turns.ask(random_prompt(40))
        assert cached == 0
        for turn, mode in enumerate([turns.mode, "off", "chain", turns.mode]):
            before = len(text)
            cached, text = turns.ask(text + random_prompt(4 * turn, seed=turn + 1), speculation=mode)
            assert cached == before - 1


@pytest.mark.parametrize(("name", "draft"), PAIRS)
def test_rewinds(name, draft, rig):
    """The first answer is longer than any window. A recurrent state goes back only to its checkpoint."""
    prompt, recurrent = random_prompt(50), "hybrid" in name
    with Turns(rig, name, draft) as turns:
        turns.ask(prompt, max_tokens=60 if rig.exact else 300, speculation="off")
        assert turns.ask(prompt)[0] >= 30
        assert turns.ask(prompt[:47] + random_prompt(30, seed=1))[0] >= 30
        assert turns.ask(prompt[:20] + random_prompt(40, seed=2))[0] == (0 if recurrent else 20)
        assert turns.ask(prompt[:10])[0] <= 9
        assert turns.ask(prompt[:1])[0] == 0
        assert turns.ask(prompt)[0] <= 1
        assert turns.ask(prompt, cache_prompt=False)[0] == 0


@pytest.mark.parametrize("name", ["narrow llama", "narrow hybrid"])
def test_a_prompt_that_was_cancelled_halfway(name, rig):
    prompt = random_prompt(100)
    with Turns(rig, name, "window", n_batch=32) as turns:
        turns.ask(prompt[:50])
        request = turns.warm.submit(prompt)
        turns.warm.step()
        request.cancel()
        assert turns.ask(prompt[:90])[0] > 50
        turns.ask(prompt[:60])


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_request_goes_to_the_slot_that_knows_its_prefix(name, rig):
    generator, plain = rig.load(name, n_parallel=3), rig.plain(name)
    prompts = [random_prompt(30, seed) for seed in range(3)]
    texts = [prompt + plain.compare(generator, prompt, max_tokens=3).tokens for prompt in prompts]
    for text in reversed(texts):
        assert plain.compare(generator, [*text, 5], max_tokens=3).stats.cached_tokens == 32


@pytest.mark.parametrize("n_ubatch", [8, 512])
def test_rejected_drafts_push_no_key_out_of_the_targets_window(n_ubatch, rig):
    """llama.cpp reuses the cells behind a window, which a draft moves forward for the length of a pass."""
    plain, options = rig.plain("sliding"), {"max_tokens": 50, "logprobs": 1}
    prompts = [random_prompt(length, seed=length) for length in (30, 5, 14, 9)]
    script = scripted.Chain(*(plain.text(prompt, **options) for prompt in prompts), spoil_at=3)
    generator = rig.load("sliding", script, n_ctx=100, n_parallel=3, n_ubatch=n_ubatch, max_tree_budget=16)
    outputs = generator.generate_batch(prompts, **DEFAULTS | options, speculation="chain", draft_max=15)
    for prompt, output in zip(prompts, outputs, strict=True):
        plain.check(output, prompt, **options)


def turn(length, seed):
    """A message, and the token that ends it."""
    return [*random_prompt(length, seed), EOS]


OPENING = random_prompt(12, seed=99)


@pytest.fixture(params=["on", "off"])
def kernels(request, monkeypatch):
    if request.param == "off":
        monkeypatch.setenv("PYDFLASH_KERNELS", "off")


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("name", "draft"), PAIRS[2:])
def test_two_chats_share_a_slot_through_host_memory(name, draft, rig):
    """A template writes an answer anew, so each prompt parts from the last where the answer began."""
    system = turn(70, seed=0)
    with Turns(rig, name, draft, cache_ram=64) as turns:
        chats = [system + turn(30, seed) for seed in (1, 2)]
        assert turns.ask(chats[0] + OPENING)[0] == 0
        assert turns.ask(chats[1] + OPENING)[0] == len(system)
        for number in range(4):
            chat = chats[number % 2]
            known = len(chat)
            chat += turn(9, seed=10 + number) + turn(9, seed=20 + number)
            assert turns.ask(chat + OPENING)[0] >= known


@pytest.mark.parametrize(("name", "draft"), PAIRS[-2:])
def test_a_chat_goes_back_past_its_tool_calls(name, draft, rig):
    """Templates drop the reasoning of earlier questions, which changes every turn since the last one."""
    question = turn(70, seed=0) + turn(20, seed=1)
    with Turns(rig, name, draft, ctx_checkpoints=8) as turns:
        chat = list(question)
        for step in range(3):
            turns.ask(chat + OPENING)
            chat += OPENING + turn(15, seed=step + 2) + turn(15, seed=step + 12)
        assert turns.ask(question + turn(150, seed=30) + OPENING)[0] == len(question)


@pytest.mark.parametrize(("count", "cached"), [(0, [0, 0]), (1, [0, 104]), (32, [101, 104])])
def test_the_number_of_checkpoints(count, cached, rig):
    generator, prompt = rig.load("hybrid", ctx_checkpoints=count), turn(100, seed=0) + OPENING[:11]
    found = []
    for shared in 102, 106:
        generator.generate(prompt, max_tokens=2, cache_prompt=False)
        found.append(rig.plain("hybrid").compare(generator, prompt[:shared] + [1] * 9).stats.cached_tokens)
    assert found == cached


def test_checkpoints_in_the_middle_of_a_prompt_keep_their_distance(rig):
    prompt = [token for seed in range(10) for token in turn(39, seed)]
    generator = rig.load("hybrid", checkpoint_min_step=100)
    generator.generate(prompt, max_tokens=1)
    found = [generator.generate(prompt[:end], max_tokens=1).stats.cached_tokens for end in (330, 310, 190)]
    assert found == [320, 200, 80]


def test_host_memory_holds_the_newest_conversations_that_fit(rig):
    """Each of these takes 0.4 MiB in float32, and half of that in float16."""
    generator, plain = rig.load("llama", cache_ram=1), rig.plain()
    prompts = [random_prompt(200 if rig.exact else 400, seed) for seed in range(4)]
    for prompt in prompts:
        generator.generate(prompt, max_tokens=1)
    found = [plain.compare(generator, prompts[i], max_tokens=1).stats.cached_tokens for i in (1, 2, 0)]
    assert found == [len(prompts[0]) - 1] * 2 + [0]


@pytest.mark.parametrize("cache_ram", [0, 64])
@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_two_chats_with_one_system_message_keep_their_caches(name, cache_ram, rig):
    generator, plain = rig.load(name, n_parallel=2, cache_ram=cache_ram), rig.plain(name)
    chats = [turn(200, seed=0) + turn(40, seed) for seed in (1, 2)]
    for chat in chats:
        generator.generate(chat + OPENING, max_tokens=2)
    for chat in chats:
        assert plain.compare(generator, chat + turn(9, seed=3) + OPENING).stats.cached_tokens == len(chat)


@pytest.mark.parametrize("cache_ram", [0, 64])
@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_new_chat_finds_the_system_message_of_another_slot(name, cache_ram, rig):
    generator, system = rig.load(name, n_parallel=4, cache_ram=cache_ram), turn(200, seed=0)
    generator.generate(system + turn(40, seed=1) + OPENING, max_tokens=2)
    output = rig.plain(name).compare(generator, system + turn(40, seed=2) + OPENING)
    assert output.stats.cached_tokens == len(system)


@pytest.mark.parametrize("shared", [60, 150, 280])
def test_raw_prompts_take_the_slot_that_has_their_start(shared, rig):
    """No slot is spent on each of them, so the chat keeps its own."""
    generator, chat = rig.load(n_parallel=2, cache_ram=0), turn(50, seed=9) + OPENING
    generator.generate(random_prompt(300), max_tokens=2)
    for seed in 1, 2, 3:
        prompt = random_prompt(shared) + random_prompt(300 - shared, seed)
        assert rig.plain().compare(generator, prompt).stats.cached_tokens == shared
        assert generator.generate(chat, max_tokens=1).stats.cached_tokens == (len(chat) - 1) * (seed > 1)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("start", "ending", "most_read"),
    [
        pytest.param(random_prompt(400), [], 64 + 4, id="a raw prompt"),
        pytest.param(random_prompt(400), [EOS, *OPENING], 64 + 4, id="a question after a document"),
        pytest.param(
            turn(70, 0) + turn(150, 1), turn(150, 2) + OPENING, 30 + 151 + len(OPENING), id="the last message"
        ),
    ],
)
def test_a_hybrid_reads_no_more_than_llama_server_when_a_prompts_end_changes(start, ending, most_read, rig):
    """That has checkpoints before the last message, and a micro-batch and 4 tokens before the end."""
    with Turns(rig, "narrow hybrid", "window", n_ubatch=64) as turns:
        for seed in 5, 6, 7:
            prompt = start + random_prompt(30, seed) + ending
            cached, _ = turns.ask(prompt)
            assert len(prompt) - cached <= most_read or seed == 5


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", ["narrow sliding mellum", "narrow hybrid"])
def test_chats_with_an_mtp_layer_come_back_from_host_memory(name, rig, tmp_path):
    file = targets.with_mtp_layer(target(name)).save(tmp_path / "mtp.gguf")
    generator = rig.load(file, None, spec_type="draft-mtp", cache_ram=64)
    plain, options = rig.plain(name, ours=generator.info.exact), {"speculation": "chain"} | DRAFTER_ALONE
    chats = [turn(100, seed) for seed in (1, 2)]
    for number in range(6):
        prompt = chats[number % 2] + OPENING
        stats = plain.compare(generator, prompt, **options).stats
        assert stats.drafted_tokens
        assert stats.cached_tokens >= (100 if number >= 2 else 0)
        if number >= 2:
            chats[number % 2] += turn(9, seed=number)


@pytest.mark.parametrize("small", ["narrow hybrid", "narrow sliding"])
def test_a_small_drafter_goes_back_to_its_own_checkpoint(small, rig):
    """Reading the prompt again would show only as time, so this counts the drafter's rows."""
    generator = rig.load("narrow qwen3", rig.target_file(small), spec_type="draft-simple", n_ctx=2048)
    prompt, options = random_prompt(1000), DEFAULTS | DRAFTER_ALONE | {"speculation": "chain"}
    found = []
    for _ in range(2):
        with hooks(on_prompt_chunk=(chunks := []).append):
            drafts = [paths_of(chunk.draft) for chunk in generator.stream(prompt, **options)]
        found.append((sum(chunks), drafts))
    assert found[0][0] > 1900
    assert found[1][0] <= 16 + options["max_tokens"]
    assert found[0][1] == found[1][1]
