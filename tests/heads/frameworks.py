"""Moves NumPy arrays into PyTorch, CuPy and JAX, and back. A framework that is missing skips the test."""

import os

import ml_dtypes
import numpy as np
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU


def converter(framework, device):
    module = pytest.importorskip(framework)
    on_gpu = device != "cpu"

    def to_torch(array):
        if array.dtype == ml_dtypes.bfloat16:
            return module.tensor(array.view(np.int16), device=device).view(module.bfloat16)
        return module.tensor(array, device=device)

    def to_cupy(array):
        if array.dtype == ml_dtypes.bfloat16:
            pytest.skip("needs bfloat16 in CuPy")
        return module.asarray(array)

    if framework == "jax":
        try:
            place = module.devices("gpu" if on_gpu else "cpu")[0]
        except RuntimeError:
            pytest.skip("needs JAX for CUDA")
        return lambda array: module.device_put(array, place)
    if framework == "torch" and on_gpu and not module.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    return {"torch": to_torch, "cupy": to_cupy}[framework]


def to_numpy(array):
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)
