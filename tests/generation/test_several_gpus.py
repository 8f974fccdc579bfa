"""A target whose layers are spread over GPUs has the bits that it has on one.

Without a GPU, the CPU stands for several. With one, ggml shows it as two devices in a process of their own.
"""

import os
import subprocess
import sys

import pytest

import pydflash
from pydflash import _native
from tests.generation.expected import paths_of
from tests.generation.plain import DEFAULTS
from tests.generation.rig import DRAFTER_ALONE, MODES, random_prompt
from tests.generation.test_pool import PAIRS, WHOLE, Agents, load
from tests.kernels.test_any_type import ROOT
from tests.support import gemma, targets, vision
from tests.support.hooks import hooks

SPLIT_PAIRS = [*PAIRS, ("narrow llama", "last layer")]


@pytest.fixture
def spread(rig):
    """Calls a function that loads a generator, so that it takes several devices."""
    gpus = [device.name for device in pydflash.devices()[1:]]
    if rig.device != "cpu" and len(gpus) < 2:
        pytest.skip("needs two GPUs")

    def spread(load, count=2):
        if rig.device != "cpu":
            return load(device=",".join(gpus[:2]), tensor_split=[45, 55])
        with hooks(simulated_gpus=count):
            return load()

    return spread


def test_two_devices_on_one_card(gpu):
    if len(pydflash.devices()) > 2:
        pytest.skip("the other tests have several GPUs already")
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", __file__, "-k", "cuda"]
    done = subprocess.run(
        command, env=os.environ | {"GGML_CUDA_DEVICES": "2"}, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0 and "needs two GPUs" not in done.stdout, done.stdout[-3000:]


@pytest.mark.parametrize(("name", "draft"), SPLIT_PAIRS)
def test_the_text_and_the_drafts_are_those_of_one_device(name, draft, spread, rig, tmp_path):
    one, several = load(rig, name, draft), spread(lambda **own: load(rig, name, draft, **own), count=3)
    prompt, options = random_prompt(300), DEFAULTS | WHOLE | DRAFTER_ALONE
    for mode in MODES:
        rig.plain(name).compare(several, prompt, **WHOLE, speculation=mode)
    drafts = [
        [paths_of(chunk.draft) for chunk in own.stream(prompt, **options, speculation="tree")]
        for own in (one, several)
    ]
    assert drafts[0] == drafts[1]

    # Only a generator with the same split can use a file's caches, which also shows that there is one.
    several.save_conversation(prompt, tmp_path / "chat")
    same = spread(lambda **own: load(rig, name, draft, **own), count=3)
    assert same.restore_conversation(tmp_path / "chat").read_tokens == 0
    rig.plain(name).compare(same, [*prompt, 5], **WHOLE)
    assert load(rig, name, draft).restore_conversation(tmp_path / "chat").read_tokens == len(prompt) - 1


@pytest.mark.parametrize(("name", "draft"), PAIRS[3:5])
def test_conversations_over_a_pool_that_is_too_small(name, draft, spread, rig):
    generator = spread(lambda **own: load(rig, name, draft, n_ctx=450, n_parallel=4, cache_ram=64, **own))
    Agents(generator, rig.plain(name), seed=1).run(requests=12)


@pytest.mark.parametrize("crowded", [0, 1])
def test_each_gpu_gets_layers_by_the_room_that_it_has(crowded, rig, tmp_path):
    """A margin takes room as a drafter does, and llama.cpp's own split knows of neither."""
    gpus = pydflash.devices()[1:3]
    if rig.device == "cpu" or len(gpus) < 2:
        pytest.skip("needs two GPUs")
    file = targets.tiny(layers=10).save(tmp_path / "deep.gguf")
    room = min(gpu.memory_free for gpu in gpus)
    margins = [(gpu.memory_free - room // (4 if i == crowded else 1)) >> 20 for i, gpu in enumerate(gpus)]
    options = _native.TargetOptions()
    options.device, options.fit_target = ",".join(gpu.name for gpu in gpus), margins
    options.n_ctx, options.fit_layers = 512, True
    assert _native.fitted(file, "", options).tensor_split == [[1.5, 9.5], [7.5, 3.5]][crowded]
    generator, prompt = rig.load(file, device=options.device, fit_target=margins), random_prompt(20)
    assert generator.info.exact, generator.info.inexact_reason
    assert generator.score(prompt).logprobs == rig.load(file).score(prompt).logprobs


def test_an_images_rows_reach_the_layers_of_every_device(spread, rig, tmp_path):
    file, projector = (
        vision.qwen3vl().save(tmp_path / "a.gguf"),
        vision.qwen_projector(deepstack=2).save(tmp_path / "b.gguf"),
    )
    one, several = (
        rig.load(file, mmproj=projector),
        spread(lambda **own: rig.load(file, mmproj=projector, **own), count=4),
    )
    assert several.info.exact, several.info.inexact_reason
    chat = [vision.asking(vision.picture(0), "What is this?")]
    assert (
        several.generate(chat, **DEFAULTS | WHOLE).logprobs == one.generate(chat, **DEFAULTS | WHOLE).logprobs
    )


def test_layers_that_share_a_cache_across_devices_fall_back(spread, rig, tmp_path):
    file = gemma.gemma4(shared_layers=2).save(tmp_path / "gemma.gguf")
    assert "another device" in spread(lambda **own: rig.load(file, **own), count=99).info.inexact_reason
