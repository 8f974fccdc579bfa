"""LoRA adapters in PEFT's format."""

import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

from pydflash.errors import ModelError
from pydflash.formats import converter, hub, repository
from pydflash.formats.config import Config, read_json
from pydflash.formats.files import is_public, naming, refuse_placeholder

# llama.cpp has no place for these. Its converter would drop some of them without a word.
_UNSUPPORTED = (
    "alpha_pattern",
    "fan_in_fan_out",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "use_dora",
)
# These ways to initialise an adapter also change the base model's weights.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def is_adapter(folder: Path) -> bool:
    """A merged model may have its adapter's files left beside it, and counts as a model."""
    if not (folder / "adapter_config.json").is_file():
        return False
    return not repository.checkpoint_files(repository.listing(folder))


def base_name(folder: Path) -> str:
    """The model that an adapter says it was trained on; empty if it names none."""
    return Config(read_json(folder / "adapter_config.json")).text("base_model_name_or_path", "")


def base_settings(folder: Path, base: Path | None) -> dict[str, Any]:
    """The config.json of `base` if that is a checkpoint, else of the model that the adapter names."""
    if base is None or not base.is_dir():
        with naming(folder):
            base = _find_base(folder)
    with naming(base):
        settings = read_json(base / "config.json")
    settings.pop("quantization_config", None)  # QLoRA quantises the base, but not the adapter.
    return settings


def write_adapter(folder: Path, base: dict[str, Any], output: Path, type: str) -> None:
    """Converts an adapter, given its base's settings."""
    with naming(folder):
        settings = _plain_settings(Config(read_json(folder / "adapter_config.json")))
    if not (weights := repository.adapter_files(repository.listing(folder))[1:]):
        raise FileNotFoundError(f"{folder} has no adapter_model.safetensors or adapter_model.bin")
    with naming(folder):
        refuse_placeholder(folder / weights[0])
    converter.require(folder, "this is a PEFT adapter")
    with tempfile.TemporaryDirectory(prefix="pydflash-") as scratch:
        staged, staged_base = Path(scratch, "adapter"), Path(scratch, "base")
        staged.mkdir()
        staged_base.mkdir()
        (staged / "adapter_config.json").write_text(json.dumps(settings))
        (staged / weights[0]).symlink_to((folder / weights[0]).absolute())
        (staged_base / "config.json").write_text(json.dumps(base))
        try:
            converter.convert_adapter(staged, staged_base, output, type, private=not is_public(folder))
        except ValueError as error:
            error.args = (str(error).replace(str(staged), str(folder)),)
            raise


def _find_base(folder: Path) -> Path:
    name = base_name(folder)
    if os.path.isdir(name):
        return Path(name)
    cause = f"its base model {name!r} is neither a folder nor a hub name"
    if hub.is_name(name):
        try:
            found = hub.find(name, ["settings"])
            return found.downloaded or hub.download(found)
        except FileNotFoundError as error:
            cause = str(error)
    raise ModelError(f"{cause}; run `pydflash convert` on the adapter, with --target BASE_FOLDER")


def _plain_settings(config: Config) -> dict[str, Any]:
    """Settings for llama.cpp, which scales each matrix by alpha over its rank."""
    config.only("peft_type", "LORA")
    rank_stabilised = config.flag("use_rslora", False)
    refused = [key for key in _UNSUPPORTED if config.values.get(key)]
    refused += ["bias"] if config.text("bias", "none") != "none" else []
    refused += ["rank_pattern"] if rank_stabilised and config.values.get("rank_pattern") else []
    if str(config.values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        refused.append("init_lora_weights")
    if refused:
        raise ModelError(
            f"llama.cpp cannot apply an adapter with {refused[0]} = {config.values[refused[0]]!r:.80}; "
            "merge it with PEFT's merge_and_unload(), and name the merged folder with -m"
        )
    # rsLoRA divides alpha by the square root of the rank.
    alpha = config.number("lora_alpha") * (math.sqrt(config.integer("r")) if rank_stabilised else 1)
    return config.values | {"lora_alpha": alpha}
