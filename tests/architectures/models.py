"""A tiny model of each of llama.cpp's architectures: its own tests' settings, with weights of ours.

A model is named `ARCHITECTURE`, `ARCHITECTURE+moe`, or after one of the VARIANTS.
"""

import re
import subprocess
import zlib
from pathlib import Path

import gguf
import numpy as np

from pydflash import _native
from tests.architectures.variants import VARIANTS
from tests.support.llama_source import LLAMA_SOURCE
from tests.support.targets import tiny
from tests.support.tokenizer import VOCAB

LIBRARIES = Path(_native.__file__).parent / "lib"

# The declarations in llama.cpp's test that give each model's keys.
DECLARATIONS = (
    "static bool host_experts_test",
    "struct kv_writer",
    "static gguf_context_ptr get_gguf_ctx",
    "static bool moe_mandatory",
    "static bool moe_implemented",
)
EXPERTS = 6  # The tests' models use 2 of 2, where any routing would pass.

_MATRIX = re.compile(
    r"(token_embd|output|attn_(q|k|v|qkv|output|q_[ab]|kv_a_mqa|kv_b|k_b|v_b)|ffn_(gate_up|gate|up|down)(_exps|_shexp)?"
    r"|ssm_(in|out))\.weight"
)
_OPTIONAL_SCALE = re.compile(r"(?<!ffn_gate_inp)\.(\w+_)?scale$")  # as in NVFP4 and FP8 files


class NoModelError(RuntimeError):
    """llama.cpp cannot make a model of its test's keys."""


class Models:
    """Builds `describe.cpp` in a folder, and writes models there."""

    def __init__(self, folder):
        self.folder, self.program = folder, folder / "describe"
        test = (LLAMA_SOURCE / "tests" / "test-llama-archs.cpp").read_text()
        parts = [re.search(rf"^{start}\b.*?^}};?$", test, re.M | re.S)[0] for start in DECLARATIONS]
        (folder / "test_models.h").write_text("\n".join(parts))
        command = ["c++", "-std=c++17", Path(__file__).with_name("describe.cpp"), "-o", self.program]
        command += [f"-I{LLAMA_SOURCE / part}" for part in ("include", "src", "ggml/include")]
        command += [f"-I{folder}", f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}"]
        subprocess.run([*command, "-lpydflash-llama", "-lpydflash-ggml", "-lpydflash-ggml-base"], check=True)
        (folder / "keys").mkdir()
        subprocess.run([self.program, "keys", folder / "keys"], check=True)
        self.names = sorted([*(file.stem for file in (folder / "keys").iterdir()), *VARIANTS])

    def write(self, name, matrix_type="F32", scales=False, settings=None, tokenizer=False):
        """With `tokenizer`, it has that of the tiny targets, and so can take their drafters and chats."""
        base, changes = VARIANTS.get(name, (name, {}))
        changes = changes | (settings or {})
        path, architecture = self.folder / f"{name}.gguf", base.removesuffix("+moe")
        fields = gguf.GGUFReader(self.folder / "keys" / f"{base}.gguf").fields
        keys = {key: (field.contents(), *field.types) for key, field in fields.items() if key[:5] != "GGUF."}
        if keys.get(f"{architecture}.expert_count", [0])[0] == 2:
            changes = {"expert_count": EXPERTS} | changes
        if tokenizer:
            changes = {"vocab_size": VOCAB} | changes
            keys = {key: value for key, value in keys.items() if not key.startswith("tokenizer.")}
            own = {key: value for key, value in tiny().metadata.items() if key.startswith("tokenizer.")}
            keys |= {key: (value, *_types(value)) for key, value in own.items()}
        for key, value in changes.items():
            keys[f"{architecture}.{key}"] = value, *_types(value)
        _save(path, architecture, keys, {})

        tensors = {}
        for tensor, shape in self._shapes(path).items():
            needed = architecture == "gemma4" and tensor.endswith("ffn_down_exps.scale")
            if scales or needed or not _OPTIONAL_SCALE.search(tensor):
                quantized = _MATRIX.fullmatch(re.sub(r"^blk\.\d+\.", "", tensor)) and shape[-1] % 32 == 0
                quantized = quantized or (
                    matrix_type == "F16" and "ple_conv1d" in tensor
                )  # as its converter does
                kind = gguf.GGMLQuantizationType[matrix_type if quantized else "F32"]
                tensors[tensor] = gguf.quants.quantize(_weights(architecture, tensor, shape), kind), kind
        _save(path, architecture, keys, tensors)
        return path

    def _shapes(self, keys):
        backend = min(LIBRARIES.glob("libpydflash-ggml-cpu*"), key=lambda file: "x64" not in file.name)
        run = subprocess.run([self.program, "tensors", keys, backend], capture_output=True, text=True)
        if run.returncode:
            raise NoModelError(" ".join(run.stderr.splitlines()[-2:]))
        return {name: tuple(map(int, sizes)) for name, *sizes in map(str.split, run.stdout.splitlines())}


def _types(value):
    if isinstance(value, list):
        return gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.get_type(value[0])
    return (gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value),)


def _save(path, architecture, keys, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, typed_value in keys.items():
        if key != "general.architecture":
            writer.add_key_value(key, *typed_value)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights(architecture, name, shape):
    """Values at which every layer matters to the logits, as in a trained model."""
    normal = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if "rope_f" in name or re.search("ffn.act", name):
        return 1 + abs(normal)
    if name.endswith("ssm_a"):
        return -0.05 - 0.25 * abs(normal)  # A state fades over some tokens.
    if name.endswith("bias") or "exp_probs_b" in name:
        return 0.1 * normal
    if architecture in ("gemma3n", "gemma4") and "attn_q_norm" in name:
        return (1 + 0.1 * normal) * shape[-1] ** -0.5  # Nothing else scales their attention.
    if re.search(r"norm|_ln\.|scale|_resid_|_temp|_clip|ssmax|ssm_d\b|attn_sinks", name):
        return 1 + 0.1 * normal
    return normal * shape[-1] ** -0.5
