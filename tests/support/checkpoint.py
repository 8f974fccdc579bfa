"""A Hugging Face folder held in memory, so that a test can alter it before saving it."""

import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file


@dataclass
class Checkpoint:
    config: dict
    tensors: dict

    @classmethod
    def load(cls, folder):
        """Reads a folder, widening bfloat16 to float32."""
        tensors = {
            name: tensor.astype(np.float32) if tensor.dtype == ml_dtypes.bfloat16 else tensor
            for name, tensor in load_file(Path(folder, "model.safetensors")).items()
        }
        return cls(json.loads(Path(folder, "config.json").read_bytes()), tensors)

    def save(self, folder):
        """Writes config.json and model.safetensors, and returns the folder."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=1))
        save_file(self.tensors, folder / "model.safetensors")
        return folder

    def setting(self, key, default=None):
        """A drafter's setting, which lies under `dflash_config` or at the top."""
        return (self.config | self.config.get("dflash_config", {})).get(key, default)
