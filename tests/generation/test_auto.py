"""What "auto" chooses, on machines whose clock is the test's."""

import random
from itertools import pairwise

import pytest

from tests.generation.plain import DEFAULTS
from tests.generation.rig import random_prompt
from tests.support import scripted
from tests.support.hooks import hooks, kernels

PROMPT = random_prompt(20)
# With every token forced, rounding cannot part the text from the script on any device.
FORCED = {"logit_bias": {7: 1000}, "speculation": "auto", "temperature": 0}
TEXT = PROMPT + [7] * 4000
NOISE = {"temperature": 1000, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1, "ignore_eos": True}


class Machine:
    """Plain decoding takes a second a token. Each more row takes `row`, and a draft `draft`."""

    def __init__(self, row=0.1, draft=0.3):
        self.row, self.draft, self.now, self._passing = row, draft, 0.0, False
        self.slowdown = lambda length: 1  # by other programs, while the text has this length
        self.interrupted = lambda: False  # is asked once a pass

    def timed(self, function):
        def draft(tokens, budget):
            self.now += self.draft * self.slowdown(len(tokens))
            return function(tokens, budget)

        return draft

    def _verify_row(self, text, logits):
        self.now += self._next_row() * self.slowdown(len(text))
        if not self._passing and self.interrupted():
            self.now += 29
        self._passing = True

    def _next_row(self):
        return self.row if self._passing else 1

    def run(self, generator, prompts=(PROMPT,), **options):
        """The first request's rounds, and the speed of all over that of plain decoding in one slot."""
        requests, start = [generator.submit(prompt, **options) for prompt in prompts], self.now
        with hooks(clock=lambda: self.now, on_logits=self._verify_row):
            while generator.step():
                self._passing = False
        self._passing = False
        chunks = requests[0].poll()[1:]
        return chunks, sum(request.result().stats.tokens for request in requests) / (self.now - start)


class TiledMachine(Machine):
    """As on a GPU, a pass costs what it would with its rows rounded up to a power of two."""

    def _next_row(self):
        rows = self._rows if self._passing else 0
        self._rows = rows + 1
        if rows == 0:
            return 1
        return self.row * rows if rows.bit_count() == 1 else 0  # If the tile is full, this row doubles it.


@pytest.fixture
def load(rig):
    """A generator that costs rows as the machine charges them."""

    def load(draft, name="llama", tiles=False, **options):
        with hooks(tiles=tiles):
            return rig.load(name, draft, **{"n_ctx": 2048} | options)

    return load


def widths(chunks):
    return [len(chunk.draft or [0]) for chunk in chunks]


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_drafting_stops_while_drafts_are_wrong_and_resumes_when_they_turn_good(name, load):
    machine, script = Machine(), scripted.AlwaysWrong(TEXT, right_from=300)
    chunks, _ = machine.run(load(machine.timed(script), name), **FORCED, max_tokens=800)
    assert sum(width > 1 for width in widths(chunks[10:270])) <= 3
    assert len(chunks) < 280 + 60


@pytest.mark.parametrize("draft", [0.05, 0.5])
def test_a_useless_drafter_costs_little_from_the_first_request(draft, load):
    machine = Machine(draft=draft)
    _, speed = machine.run(load(machine.timed(scripted.AlwaysWrong(TEXT))), **FORCED, max_tokens=256)
    assert speed >= 0.95


@pytest.mark.parametrize("row", [0.02, 0.3, 1])
def test_the_lookup_costs_little_on_text_that_nothing_predicts(row, load):
    _, speed = Machine(row).run(load(None), **NOISE, max_tokens=256)
    assert speed >= 0.95


# On an H100 a row costs about 0.01 of a plain step. Smaller cards have less arithmetic for their bandwidth.
@pytest.mark.parametrize("row", [0.01, 0.03])
@pytest.mark.parametrize("draft", [0.05, 0.5])
def test_useless_drafts_cost_little_where_rows_come_in_tiles(row, draft, load):
    machine = TiledMachine(row, draft)
    generator = load(machine.timed(scripted.AlwaysWrong(TEXT)), tiles=True)
    assert machine.run(generator, **FORCED, max_tokens=256)[1] >= 0.95
    assert machine.run(load(None, tiles=True), **NOISE, max_tokens=256)[1] >= 0.95


def test_a_right_drafter_that_is_too_slow_is_seldom_called(load):
    machine, script = Machine(draft=10), scripted.Chain(TEXT, spoil_at=3)
    machine.run(load(machine.timed(script)), **FORCED, max_tokens=400)
    assert script.calls <= 10


def test_drafts_that_are_accepted_whole_widen_at_once(load):
    machine = Machine(row=0.05)
    chunks, _ = machine.run(load(machine.timed(scripted.Chain(TEXT))), **FORCED, max_tokens=400)
    assert max(widths(chunks[:4])) >= 32
    assert len(chunks) <= 12


@pytest.mark.parametrize(
    ("tiles", "row", "best_width"),
    [(False, 0.02, 14), (False, 0.15, 6), (False, 0.9, 1), (True, 0.01, 16), (True, 0.1, 8)],
)
def test_the_width_suits_the_cost_of_a_row(tiles, row, best_width, load):
    """Each drafted token is right with a chance of 0.8, so the best speed at any fixed width is known."""
    machine, chance = (TiledMachine if tiles else Machine)(row, draft=0), random.Random(0)
    generator = load(
        lambda tokens, budget: [7 if chance.random() < 0.8 else 8 for _ in range(budget)], tiles=tiles
    )
    _, speed = machine.run(generator, **FORCED, max_tokens=1500)
    assert speed >= 0.9 * (1 - 0.8**best_width) / 0.2 / (1 + row * (best_width - 1))


def test_a_drafter_rests_while_the_lookup_is_copying(load):
    machine, script = Machine(draft=2), scripted.Chain(TEXT, spoil_at=5)
    chunks, _ = machine.run(load(machine.timed(script), spec_type="lookup"), **FORCED, max_tokens=2000)
    assert script.calls < len(chunks) / 3
    assert chunks[-1].stats.tokens_per_round > 30


def test_a_pass_gives_its_rows_to_the_slot_that_can_use_them(load):
    machine, other = Machine(), random_prompt(20, seed=1)
    right, wrong = scripted.Chain(TEXT), scripted.AlwaysWrong(other + [7] * 4000)
    generator = load(lambda *arguments: right(*arguments) or wrong(*arguments), n_parallel=2)
    chunks, _ = machine.run(generator, [other, PROMPT], **FORCED, max_tokens=1000)
    assert right.calls > 15 and max(widths(chunks[8:15])) == 1
    assert right.calls - right.lost < 40


@pytest.mark.parametrize("tiles", [False, True])
@pytest.mark.parametrize(
    "busy", [range(300), range(100, 300), range(21, 24), range(22, 40)], ids=lambda busy: str(busy)[5:]
)
def test_drafting_recovers_from_a_busy_machine_within_a_request(busy, tiles, load):
    """While the text's length is in `busy`, all takes 30 times as long. Drafts turn good at 300 tokens."""
    machine, script = (TiledMachine if tiles else Machine)(row=0.05), scripted.Chain(TEXT, spoil_at=5)
    machine.slowdown = lambda length: 30 if length in busy else 1
    generator = load(
        machine.timed(lambda tokens, budget: script(tokens, budget) if len(tokens) > 300 else [8] * budget),
        tiles=tiles,
    )
    chunks, _ = machine.run(generator, **FORCED, max_tokens=1000)
    assert [len(chunk.tokens) for chunk in chunks[-60:-1]].count(5) > 50


@pytest.mark.parametrize("tiles", [False, True])
@pytest.mark.parametrize("share", [0.03, 0.3])
def test_drafting_goes_on_while_other_programs_interrupt_passes(share, tiles, load):
    """This share of the passes loses the time of 29. A right draft brings 5 tokens a round."""
    for seed in range(8):
        machine, chance = (TiledMachine if tiles else Machine)(row=0.05), random.Random(seed)
        machine.interrupted = lambda chance=chance: chance.random() < share
        with load(scripted.Chain(TEXT, spoil_at=5), tiles=tiles, max_tree_budget=15) as generator:
            chunks, _ = machine.run(generator, **FORCED, max_tokens=600)
        assert chunks[-1].stats.tokens_per_round > 3, f"seed {seed}"


def test_narrow_passes_are_tried_where_every_wide_one_is_interrupted(load):
    """On a busy machine, a pass that outlasts its time slice waits for the other programs."""

    class SlicedMachine(Machine):
        def _next_row(self):
            self._rows = self._rows + 1 if self._passing else 1
            return super()._next_row() + 500 * (self._rows == 10)

    chunks, _ = SlicedMachine().run(load(scripted.Chain(TEXT)), **FORCED, max_tokens=600)
    assert chunks[-1].stats.tokens_per_round > 5


def test_a_run_on_a_busy_machine_leaves_nothing_to_later_runs(load):
    def run(**costs):
        with load(scripted.Chain(TEXT, spoil_at=5)) as generator:
            return widths(Machine(**costs).run(generator, **FORCED, max_tokens=100)[0])

    first = run()
    assert run(row=30) != first
    assert run() == first


def test_fixed_shapes_seldom_change(load):
    machine, chance = Machine(row=0.1), random.Random(0)
    with kernels(False), hooks(fixed_shapes=True):
        generator = load(lambda tokens, budget: [7 if chance.random() < 0.8 else 8 for _ in range(budget)])
    chunks, speed = machine.run(generator, **FORCED, max_tokens=1000)
    assert speed > 2
    steady = widths(chunks[30:-5])
    assert sum(a != b for a, b in pairwise(steady)) < len(steady) / 10


def test_auto_keeps_to_the_limits_it_is_given(load):
    generator = load(scripted.SideBranch(TEXT, depths=(2,)))
    chunks, _ = Machine(row=0.01).run(generator, **FORCED, draft_max=2, tree_budget=5, max_tokens=60)
    drafts = [chunk.draft for chunk in chunks if chunk.draft]
    assert max(draft.depths.max() for draft in drafts) == 2
    assert max(map(len, drafts)) <= 6


def test_without_trees_auto_drafts_chains_and_tree_says_why(load):
    generator = load("dflash2", "llama", max_tree_budget=0)
    chunks, _ = Machine(row=0.01).run(generator, **FORCED, max_tokens=30)
    drafts = [chunk.draft for chunk in chunks if chunk.draft]
    assert drafts
    assert all(draft.depths[-1] == len(draft) - 1 for draft in drafts)
    with pytest.raises(ValueError, match=generator.info.tree_refusal):
        generator.generate(PROMPT, **DEFAULTS, speculation="tree")
