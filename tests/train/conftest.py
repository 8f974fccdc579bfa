import pytest

from tests.support import targets

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="package")
def predictable(tmp_path_factory):
    """A target whose next token depends mostly on its last, so that a drafter learns it in a few steps."""
    target = targets.tiny(hidden=64, layers=2, ffn=64)
    for name, tensor in target.tensors.items():
        if name.endswith("attn_output.weight"):
            tensor *= 0.05
    return target.save(tmp_path_factory.mktemp("target") / "target.gguf")


@pytest.fixture
def training_device(device):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    return device
