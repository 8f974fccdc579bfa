import shutil

import pytest

from tests.architectures.models import Models
from tests.support.llama_source import LLAMA_SOURCE


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    if not LLAMA_SOURCE.is_dir():
        pytest.skip("needs the pinned llama.cpp source")
    return Models(tmp_path_factory.mktemp("architectures"))
