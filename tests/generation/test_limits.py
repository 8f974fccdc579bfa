"""The trained length of a model, and the memory that a process may take."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from tests.generation.rig import random_prompt
from tests.support import targets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

MIB = 1 << 20
PRELUDE = """
import json, sys, warnings
import pydflash

def mib(field):
    return int(open("/proc/self/status").read().partition(field + ":")[2].split()[0]) >> 10

def load(**options):
    return pydflash.Generator(sys.argv[1], device="cpu", n_threads=1, **options)
"""


def printed(script, *arguments, wrapper=(), **options):
    """The JSON that a script prints in a process of its own, where no GPU's driver maps any memory."""
    command = [*wrapper, sys.executable, "-c", PRELUDE + script, *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    child = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.fixture
def short(tmp_path):
    return targets.tiny(context=64).save(tmp_path / "short.gguf")


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({}, 64),
        ({"rope_freq_scale": 0.5}, 128),
        ({"rope_freq_scale": 0.5, "rope_scaling": "none"}, 64),
        ({"rope_freq_scale": 0.25, "rope_scaling": "yarn"}, 256),
        ({"rope_freq_scale": 0.25, "rope_scaling": "yarn", "yarn_orig_ctx": 48}, 192),
    ],
    ids=str,
)
def test_a_context_past_the_trained_length_earns_a_warning(options, trained, short, rig, recwarn):
    assert rig.load(short, n_ctx=trained, **options).info.n_ctx_train == trained
    assert not recwarn
    with pytest.warns(UserWarning, match=f"is {trained + 1}, but the target was trained on {trained} tokens"):
        rig.load(short, n_ctx=trained + 1, **options)


def test_no_error_advises_a_context_past_the_trained_length(short, rig):
    generator = rig.load(short, n_ctx=32)
    for length, advised in (63, True), (64, False):
        with pytest.raises(ValueError, match=f"{length} tokens") as error:
            generator.generate(random_prompt(length))
        assert ("n_ctx" in str(error.value)) == advised


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_DATA], ids=["-v", "-d"])
def test_the_default_context_fits_under_ulimit(limit, tmp_path, private_cache):
    file = targets.tiny(context=1 << 24).save(tmp_path / "long.gguf")
    script = "generator = load()\ngenerator.generate('a', max_tokens=2)\nprint(generator.info.n_ctx)"
    n_ctx = printed(script, file, preexec_fn=lambda: resource.setrlimit(limit, (1024 * MIB, 1024 * MIB)))
    assert 20_000 < n_ctx < 512 * MIB / 2048  # A token takes 2,048 bytes, and the cache half of what is left.


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("level", ["own", "top"])
def test_a_control_groups_limit_counts(version, level, tmp_path):
    """The child has a mount namespace of its own, in which a folder of the test's stands for the groups."""
    if subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode:
        pytest.skip("needs unshare, and user namespaces")
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller, name = ("memory", "memory.limit_in_bytes") if version == 1 else ("", "memory.max")
    if controller not in groups:
        pytest.skip(f"needs control groups of version {version}")
    top = tmp_path / controller
    own = top / groups[controller].lstrip("/")
    own.mkdir(parents=True, exist_ok=True)
    for folder in top, own:
        (folder / name).write_text(f"{(1 << 63) - 4096}\n" if version == 1 else "max\n")
    ((own if level == "own" else top) / name).write_text(f"{300 * MIB}\n")
    wrapper = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /sys/fs/cgroup && exec "$@"', tmp_path]
    assert printed("print(pydflash._native.host_memory())", wrapper=wrapper) == 300 * MIB


def test_an_mtp_layer_drafts_unasked_only_where_it_fits(tmp_path, private_cache):
    """A token takes 1,024 bytes of the target's cache and 512 of the layer's. Caches get half the room."""
    file = targets.with_mtp_layer(targets.tiny(targets.HYBRID, context=1 << 20)).save(tmp_path / "mtp.gguf")
    script = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, ((mib("VmData") + 400) << 20, resource.RLIM_INFINITY))
with warnings.catch_warnings(record=True) as caught:
    kinds = [load(n_ctx=n_ctx, n_ubatch=16).info.draft_kind for n_ctx in (150_000, 50_000)]
print(json.dumps([kinds, [str(warning.message) for warning in caught]]))
"""
    kinds, (warning,) = printed(script, file)
    assert kinds == [None, "mtp"]
    assert "does not fit in memory" in warning


FITTED_SLOTS = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, ((mib("VmData") + 400) << 20, resource.RLIM_INFINITY))
settings = [(51200, "auto"), ("auto", "auto"), ("auto", 1)]
infos = [load(n_ctx=n_ctx, n_parallel=slots, n_ubatch=16).info for n_ctx, slots in settings]
print(json.dumps([(info.n_parallel, info.n_ctx_pool) for info in infos]))
"""


def test_four_slots_share_the_context_that_one_would_have(tmp_path, private_cache):
    """A token takes 2,048 bytes, and caches get half of the room."""
    given, (slots, shared), (_, alone) = printed(
        FITTED_SLOTS, targets.tiny(context=1 << 20).save(tmp_path / "long.gguf")
    )
    assert given == [4, 51200]
    assert slots == 4 and shared > max(51200, 0.75 * alone)


def test_there_are_fewer_slots_where_their_states_would_cost_much_of_the_context(tmp_path, private_cache):
    """Each slot's window takes about a sixth of the room."""
    file = targets.tiny(targets.SLIDING, context=1 << 20, window=20_000).save(tmp_path / "long.gguf")
    _, (slots, shared), (_, alone) = printed(FITTED_SLOTS, file)
    assert slots == 2 and 0.75 * alone < shared < alone


@pytest.mark.parametrize("n_parallel", [1, 40])
def test_many_salts_take_the_memory_of_sixteen(n_parallel, short, private_cache):
    """Each takes 12 MiB of address space, whether or not its pages have been written."""
    script = f"""
generator = load(n_parallel={n_parallel})
generator.generate_batch(["a"] * {n_parallel}, max_tokens=3, speculation="chain")
before = mib("VmSize")
for _ in range(4):
    for salt in range(40):
        generator.submit(f"text {{salt}}", max_tokens=3, speculation="chain", cache_salt=str(salt))
    while generator.step():
        pass
print(mib("VmSize") - before)
"""
    assert printed(script, short) < 16 * 12 + 30
