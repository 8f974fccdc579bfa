import shutil
import subprocess
from pathlib import Path

import pytest

from pydflash import _native
from tests.support.llama_source import LLAMA_SOURCE

HERE = Path(__file__).resolve().parent
NATIVE = HERE.parents[1] / "native"


@pytest.fixture(scope="session")
def compile_program(tmp_path_factory):
    """Builds NAME.cpp of this folder against our private headers and the installed libraries."""
    ggml = LLAMA_SOURCE / "ggml"
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    if not ggml.is_dir():
        pytest.skip("needs the pinned llama.cpp source")
    libraries = Path(_native.__file__).parent / "lib"

    def build(name, *flags):
        path = tmp_path_factory.mktemp(name) / name
        command = ["c++", "-std=c++20", HERE / f"{name}.cpp", "-o", path, *flags]
        command += [f"-I{folder}" for folder in (NATIVE, NATIVE / "include", ggml / "include", ggml / "src")]
        command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lpydflash", "-lpydflash-ggml-base"]
        subprocess.run(command, check=True)
        return path

    return build
