"""A folder's tokenizer.json and chat template, as llama.cpp's `tokenizer.*` keys."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import TokenType

from pydflash.errors import ModelError
from pydflash.formats.check import LIMITS
from pydflash.formats.config import Config, Keys, read_file, read_json
from pydflash.formats.converter import UnsupportedError


def _split_pattern(letter: str, digits: str, letters: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# llama.cpp has each way of splitting text built in, under a name.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_split_pattern(r"\p{L}", r"\p{N}{1,3}", r"\p{L}"),): "llama-bpe",
    (_split_pattern(r"\p{L}", r"\p{N}", r"\p{L}"),): "qwen2",
    (_split_pattern(r"[\p{L}\p{M}]", r"\p{N}", r"\p{L}\p{M}"),): "qwen35",
}
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def read_tokenizer(folder: Path, config: Config) -> Keys:
    spec = read_json(folder / "tokenizer.json")
    settings = _optional_json(folder / "tokenizer_config.json")
    try:
        keys = _vocabulary(spec, config.integer("vocab_size", high=LIMITS["vocab_size"]))
        keys |= _special_tokens(
            keys["tokens"], settings, config | _optional_json(folder / "generation_config.json")
        )
        templates = [step["single"] for step in _steps(spec.get("post_processor")) if "single" in step]
        keys["add_bos_token"] = settings.flag("add_bos_token", any("SpecialToken" in t[0] for t in templates))
        chat = _chat_template(folder, settings)
    except (KeyError, IndexError, TypeError, AttributeError, UnicodeError) as error:
        raise ModelError(f"the tokenizer files are malformed: {error!r}") from error
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys | ({"tokenizer.chat_template": chat} if chat else {})


def _optional_json(path: Path) -> Config:
    return Config(read_json(path) if path.is_file() else {})


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer or post-processor, which may be a sequence."""
    if stage and stage["type"] == "Sequence":
        for step in stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []:
            yield from _steps(step)
    elif stage:
        yield stage


def _vocabulary(spec: dict[str, Any], size: int) -> Keys:
    model = spec["model"]
    if model["type"] != "BPE":
        raise UnsupportedError(f"tokenizer.json: a {model['type']} tokenizer is not supported, only BPE")
    entries = [(i, token, TokenType.NORMAL) for token, i in model["vocab"].items()]
    for added in spec.get("added_tokens", []):
        token = Config(added).text("content")
        control = added.get("special") or (token.startswith("<|") and token.endswith("|>"))
        entries.append((added["id"], token, TokenType.CONTROL if control else TokenType.USER_DEFINED))
    tokens, types = [f"[PAD{i}]" for i in range(size)], [int(TokenType.UNUSED)] * size
    for i, token, kind in entries:
        if not 0 <= i < size:
            raise ModelError(f"tokenizer.json has token id {i}, but vocab_size is {size}")
        tokens[i], types[i] = token, int(kind)
    if len(set(tokens)) != size:
        raise ModelError("tokenizer.json gives one token two ids")

    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    steps = [*_steps(spec.get("normalizer")), *_steps(spec.get("pre_tokenizer"))]
    keys: Keys = {"tokens": tokens, "token_type": types}
    if model.get("byte_fallback") and all(step["type"] != "ByteLevel" for step in steps):
        return keys | _sentencepiece(tokens, types, merges, steps)
    if not merges:
        raise ModelError("tokenizer.json has no merges, which llama.cpp requires")
    joined = [" ".join(merge) for merge in merges]
    return keys | {"model": "gpt2", "pre": _splitter(steps), "merges": joined, "add_space_prefix": False}


def _splitter(steps: list[dict[str, Any]]) -> str:
    found = []
    for step in steps:
        if step.get("add_prefix_space") or step.get("individual_digits") is False:
            raise UnsupportedError(f"tokenizer.json: the step {step} is not supported")
        if step["type"] == "Split":
            found.append(step["pattern"].get("Regex"))
        elif step["type"] != "NFC" and step.get("use_regex", True):  # llama.cpp runs Qwen without its NFC.
            found.append(step["type"])
    if tuple(found) not in _SPLITTERS:
        raise UnsupportedError(f"tokenizer.json: the pre-tokenizer {found} is not supported")
    return _SPLITTERS[tuple(found)]


def _sentencepiece(
    tokens: list[str], types: list[int], merges: list[list[str]], steps: list[dict[str, Any]]
) -> Keys:
    # llama.cpp joins the pair whose result scores best, so a token's score is minus its first merge's rank.
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    byte_tokens = {f"<0x{byte:02X}>" for byte in range(256)}
    prefix = any(
        step["type"] == "Prepend" or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in steps
    )
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "token_type": [
            int(TokenType.BYTE) if token in byte_tokens else kind
            for token, kind in zip(tokens, types, strict=True)
        ],
        "add_space_prefix": prefix,
    }


def _special_tokens(tokens: list[str], settings: Config, config: Config) -> Keys:
    keys: Keys = {}
    for name, key in _SPECIAL.items():
        token = settings.values.get(f"{name}_token")
        token = token["content"] if isinstance(token, dict) else token
        listed = config.values.get(f"{name}_token_id", [])
        ids = [tokens.index(token)] if token in tokens else []
        ids += [i for i in (listed if isinstance(listed, list) else [listed]) if i in range(len(tokens))]
        # GGUF has room for two more tokens that end a turn.
        slots = [key, "eot", "eom"] if name == "eos" else [key]
        keys |= {f"{slot}_token_id": int(i) for slot, i in zip(slots, dict.fromkeys(ids), strict=False)}
    return keys


def _chat_template(folder: Path, settings: Config) -> str:
    if (file := folder / "chat_template.jinja").is_file():
        return read_file(file)
    settings = _optional_json(folder / "chat_template.json") | settings
    if isinstance(named := settings.values.get("chat_template"), list):
        return Config({entry["name"]: entry["template"] for entry in named}).text("default")
    return settings.text("chat_template", "")
