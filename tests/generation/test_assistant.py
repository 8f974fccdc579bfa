"""Gemma 4's assistants, which draft from the target's own cache."""

import re
from functools import cache

import pytest

import pydflash
from pydflash import ModelError, formats
from tests.generation.plain import DEFAULTS
from tests.generation.rig import narrowed, random_prompt, rounds
from tests.server.servers import llama_server
from tests.support import gemma, targets, vision
from tests.support.hooks import kernels

# It is longer than the window, and leads to no near tie in the first tokens of either target.
PROMPT = random_prompt(40, seed=4)
TARGETS = {"dense": {}, "shared layers": {"per_layer": 32, "shared_layers": 2}}


@cache
def files(folder, name="dense"):
    target = gemma.gemma4(**TARGETS[name])
    assistant = narrowed(gemma.assistant(target), "token_embd.weight")
    narrowed(target, "token_embd.weight")
    return target.save(folder / f"gemma4 {name}.gguf"), assistant.save(folder / f"assistant {name}.gguf")


def chains(generator):
    found = rounds(generator, PROMPT, speculation="chain", draft_max=3, lookup_max=0, max_tokens=48)[:20]
    return found[-1][0], [chunk.draft.tokens[1:].tolist() for _, chunk in found]


@pytest.mark.parametrize("name", TARGETS)
def test_our_kernels_draft_what_llama_cpps_do(rig, name):
    ours = rig.load(*files(rig.folder, name))
    with kernels(False):
        theirs = rig.load(*files(rig.folder, name), device="cpu")
    assert (ours.info.draft_kind, ours.info.draft_path, theirs.info.draft_path) == (
        "assistant",
        "fused",
        "ggml",
    )
    (_, drafts), (_, expected) = chains(ours), chains(theirs)
    assert len(set(map(tuple, expected))) > 5
    compared = 20 if rig.exact else 5  # A GPU's float16 cache may break a near tie the other way.
    assert drafts[:compared] == expected[:compared]


@pytest.mark.parametrize("name", TARGETS)
def test_the_drafts_are_llama_servers(rig, stock, tmp_path, name):
    """Its log has the best candidate at each position of each draft."""
    (target, assistant), log = files(rig.folder, name), tmp_path / "log"
    flags = (
        "-m",
        target,
        "-md",
        assistant,
        "--spec-type",
        "draft-mtp",
        "-dev",
        "none",
        "-devd",
        "none",
        "-fa",
        "off",
    )
    flags += "--spec-draft-n-max", 3, "--spec-draft-p-min", 0, "-ctk", "f32", "-ctv", "f32"
    with llama_server(stock, log, *flags) as client:
        theirs = client.post("/completion", prompt=PROMPT, n_predict=48, temperature=0, return_tokens=True)
    expected = []
    for position, token in re.findall(rb"draft candidate +0, pos +(\d+): +(\d+)", log.read_bytes()):
        expected += [[]] if position == b"0" else []
        expected[-1].append(int(token))
    text, drafts = chains(rig.load(target, assistant, spec_type="draft-mtp", device="cpu"))
    assert text == (PROMPT + theirs["tokens"])[: len(text)] and drafts == expected[:20]


@pytest.mark.parametrize("ours", [True, False], ids=["fused", "ggml"])
def test_a_batch_of_trees_gives_the_plain_texts(rig, ours):
    target, assistant = files(rig.folder)
    with kernels(ours):
        generator = rig.load(target, assistant, n_parallel=3, spec_type="draft-mtp")
    prompts = [random_prompt(length, length) for length in (1, 30, 70)]
    for _ in range(2):  # The second time, they come from the prompt cache.
        outputs = generator.generate_batch(prompts, **DEFAULTS, speculation="tree")
        for prompt, output in zip(prompts, outputs, strict=True):
            rig.plain(target, ours=ours).check(output, prompt)
        assert sum(output.stats.accepted_tokens for output in outputs) > 0


def test_a_slot_drafts_beside_others_as_it_does_alone(rig):
    generator = rig.load(*files(rig.folder), n_parallel=2, spec_type="draft-mtp")
    alone = chains(generator)
    generator.submit(random_prompt(9, 1), max_tokens=400, ignore_eos=True, speculation="tree")
    generator.step()
    assert chains(generator) == alone


def test_it_drafts_after_an_image(rig):
    projector = vision.gemma_projector().save(rig.folder / "mmproj-gemma.gguf")
    generator, chat = rig.load(*files(rig.folder), mmproj=projector), [vision.asking(vision.picture(), "?")]
    plain, tree = (generator.generate(chat, **DEFAULTS, speculation=mode) for mode in ("off", "tree"))
    assert tree.tokens == plain.tokens and tree.stats.sources["assistant"].drafted_tokens > 0


def test_pairs_that_do_not_fit_are_refused(rig, tmp_path):
    target, assistant = files(rig.folder)
    assert formats.fit(target, assistant, n_ctx=256).fits
    assert formats.describe(assistant).role == "drafter"
    with pytest.raises(ModelError, match="this is a drafter, not a target"):
        pydflash.Generator(assistant)
    for other, cause in (
        (targets.tiny(), "the target is llama"),
        (gemma.gemma4(window=16), "sliding window is 24"),
    ):
        with pytest.raises(ModelError, match=cause):
            rig.load(other.save(tmp_path / "other.gguf"), assistant)
