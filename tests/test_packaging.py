"""The built package in other company: another ggml, torch, and a CPU with fewer instructions."""

import os
import shutil
import subprocess
import sys
from functools import cache

import pytest

import pydflash
from tests.support import drafters, targets

GENERATE = """
import sys, pydflash
generator = pydflash.Generator(*sys.argv[1:], device="cpu", n_threads=1, n_ctx=64, draft_screen=True)
chunks = generator.stream([1, 2, 3], max_tokens=8, temperature=0, speculation="chain", ignore_eos=True)
print([(chunk.tokens, chunk.draft and chunk.draft.tokens.tolist()) for chunk in chunks])
"""


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    target = targets.tiny().save(folder / "target.gguf")
    draft = pydflash.formats.convert(
        drafters.dflash2().save(folder / "draft"), folder / "draft.gguf", type="f32"
    )

    @cache
    def generate(before="", after="", **environment):
        command = [sys.executable, "-c", "\n".join([before, GENERATE, after]), target, draft]
        child = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
        assert child.returncode == 0, child.stderr
        return child.stdout

    return generate


def test_it_keeps_to_its_own_ggml(generate, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    names = ["ggml_init", "ggml_type_size", "ggml_nbytes", "ggml_backend_load", "llama_model_default_params"]
    source = "#include <stdlib.h>\n" + "".join(f"void {name}(void) {{ abort(); }}\n" for name in names)
    other = tmp_path / "libggml-base.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", other], input=source, text=True, check=True)
    assert generate(f"import ctypes; ctypes.CDLL({str(other)!r}, ctypes.RTLD_GLOBAL)") == generate()


@pytest.mark.parametrize("order", ["before", "after"])
def test_it_lives_beside_torch(generate, order):
    pytest.importorskip("torch")
    work = "import torch; assert (torch.ones(256, 256) @ torch.ones(256, 256)).min() == 256"
    assert generate(**{order: work}) == generate()


@pytest.mark.parametrize("kernels", ["base", "avx2"])
def test_plainer_cpu_kernels_draft_the_same(generate, kernels):
    assert generate(PYDFLASH_CPU_KERNELS=kernels) == generate()


def test_the_version_is_the_packages():
    from importlib import metadata

    try:
        assert metadata.version("pydflash") == pydflash.__version__
    except metadata.PackageNotFoundError:
        pytest.skip("needs an installed package")
