"""The default target with trained drafters: the authors' tokens, and the goals for tokens a round.

PYDFLASH_TEST_PROMPTS limits the slow tests to that many of the 60 prompts. The goals are for all 60, so a
part of them is held only to the golden rounds, and to four fifths of each goal.
"""

import json
import os
from functools import cache

import pytest

import pydflash
from pydflash import formats
from tests.generation.plain import Plain
from tests.generation.rig import DRAFTER_ALONE, MODES
from tests.support.hooks import ticking_clock

SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 1, "min_p": 0}
CHAIN = {"speculation": "chain"}


def tree(budget):
    return {"speculation": "tree", "tree_budget": budget}


@pytest.fixture(scope="module")
def default_target():
    try:
        return formats.resolve_target(None)
    except FileNotFoundError as error:
        pytest.skip(f"needs the default target: {error}")


@pytest.mark.usefixtures("default_target")
def test_the_default_pair_drafts_and_gives_the_plain_text(device):
    prompt = [{"role": "user", "content": "Write a Python function that merges two sorted lists."}]
    generator = pydflash.Generator(device=device, n_ctx=256)
    assert (generator.info.draft_kind, generator.info.draft_path) == ("dflash2", "fused")
    plain = Plain(pydflash.Generator(draft=False, device=device, n_ctx=256), slack=0)
    for mode in MODES[1:]:
        with ticking_clock():
            output = plain.compare(
                generator, prompt, speculation=mode, tree_budget=15, max_tokens=20, logprobs=5
            )
        assert "merge" in output.text
        assert output.stats.tokens_per_round > 2


class Trial:
    """The golden prompts, with the default target in float32 or as it is downloaded."""

    def __init__(self, shared, folder):
        rows = [
            json.loads(line) for line in (shared / "golden/dflash2_greedy.jsonl").read_text().splitlines()
        ]
        count = min(int(os.environ.get("PYDFLASH_TEST_PROMPTS", len(rows))), len(rows))
        self.places = [i * len(rows) // count for i in range(count)]
        self.rows, self.whole = [rows[i] for i in self.places], count == len(rows)
        self.shared, self.folder, self.outputs = shared, folder, cache(self._outputs)

    def load(self, device, kind, type, **options):
        target = self._converted(formats.DEFAULT_TARGET, "target", type) if type == "f32" else None
        draft = (
            None
            if kind == "bundled"
            else kind and self._converted(self.shared / f"drafters/smollm2-135m-{kind}", kind, type)
        )
        return pydflash.Generator(target, draft, device=device, n_ctx=1024, **options)

    def tokens_per_round(self, device, kind, type, **options):
        stats = [output.stats for output in self.outputs(device, kind, type, **options)]
        return sum(own.tokens - 1 for own in stats) / sum(own.rounds for own in stats)

    def _outputs(self, device, kind, type, draft_screen=False, **options):
        options = {"max_tokens": 256, "temperature": 0} | DRAFTER_ALONE | options
        spec_type = None if kind else "lookup"
        with self.load(device, kind, type, draft_screen=draft_screen, spec_type=spec_type) as generator:
            rows = enumerate(self.rows)
            return [generator.generate(row["prompt_tokens"], seed=seed, **options) for seed, row in rows]

    def _converted(self, source, name, type):
        path = self.folder / f"{name}-{type}.gguf"
        return path if path.exists() else formats.convert(source, path, type=type)


@pytest.fixture(scope="module")
def trial(shared, default_target, tmp_path_factory):
    return Trial(shared, tmp_path_factory.mktemp("trial"))


@pytest.fixture
def report(request, capsys):
    def report(text):
        with capsys.disabled():
            print(f"\n{request.node.name}: {text}")

    return report


@pytest.mark.slow
def test_the_chat_template_gives_the_golden_prompts(trial):
    generator, lines = (
        trial.load("cpu", False, "q8_0"),
        (trial.shared / "prompts.jsonl").read_text().splitlines(),
    )
    for place, row in zip(trial.places, trial.rows, strict=True):
        message = {"role": "user", "content": json.loads(lines[place])["prompt"]}
        assert generator.encode([message]) == row["prompt_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"), [("dflash2", CHAIN), ("dflash2", tree(31)), ("arctic", CHAIN)], ids=str
)
def test_the_golden_tokens(kind, options, trial, device, report):
    """Another implementation rounds in its own way, so even float32 may part at a very near tie."""
    plain, whole = Plain(trial.load(device, False, "f32"), slack=1e-3 if device == "cpu" else 0.05), 0
    for row, output in zip(trial.rows, trial.outputs(device, kind, "f32", **options), strict=True):
        whole += output.tokens == row["tokens"]
        plain.check_parting(output.tokens, row["tokens"], row["prompt_tokens"])
    report(f"{whole} of {len(trial.rows)} texts are the authors' to the last token")


@pytest.mark.slow
def test_the_golden_tokens_a_round(trial, device, report):
    golden = sum(len(row["tokens"]) - 1 for row in trial.rows) / sum(
        len(row["round_lengths"]) for row in trial.rows
    )
    measured = trial.tokens_per_round(device, "dflash2", "f32", **CHAIN)
    report(f"{measured:.3f} tokens a round; the authors' implementation gives {golden:.3f}")
    assert measured == pytest.approx(golden, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "type", "options", "goal"),
    [
        pytest.param("bundled", "q8_0", CHAIN, 3.8, id="default pair"),
        pytest.param("dflash2", "f32", tree(15), 4.5, id="tree of 15"),
        pytest.param("dflash2", "f32", tree(31), 4.9, id="tree of 31"),
        pytest.param("bundled", "q8_0", CHAIN | SAMPLED, 2.7, id="sampled chain"),
        pytest.param("bundled", "q8_0", tree(31) | SAMPLED, 3.5, id="sampled tree of 31"),
        pytest.param("dspark", "q8_0", CHAIN, 3.0, id="dspark"),
        pytest.param("arctic", "f32", CHAIN, 0.98 * 1.83, id="arctic"),
    ],
)
def test_tokens_a_round(kind, type, options, goal, trial, device, report):
    measured = trial.tokens_per_round(device, kind, type, **options)
    report(f"{measured:.3f} tokens a round on {len(trial.rows)} prompts; the goal for all is {goal:.2f}")
    assert measured >= goal * (1 if trial.whole else 0.8)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "goal"), [(False, 2.3), ("bundled", 5.1)], ids=["alone", "merged"])
def test_the_lookups_tokens_a_round(kind, goal, trial, device, report):
    measured = trial.tokens_per_round(device, kind, "q8_0", **tree(31), lookup_max=31)
    report(f"{measured:.3f} tokens a round on {len(trial.rows)} prompts; the goal for all is {goal:.2f}")
    assert measured >= goal * (1 if trial.whole else 0.8)


@pytest.mark.slow
def test_the_screen_keeps_the_tokens_a_round(trial, device, report):
    exact = trial.tokens_per_round(device, "bundled", "q8_0", **CHAIN)
    screened = trial.tokens_per_round(device, "bundled", "q8_0", **CHAIN, draft_screen=True)
    report(f"{screened:.3f} tokens a round, {screened / exact:.1%} of the exact head's")
    assert screened >= exact * (0.99 if trial.whole else 0.95)
