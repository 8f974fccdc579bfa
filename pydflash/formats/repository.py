"""Tells the files of a repository or folder apart by their names and sizes, and chooses a model's."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from pydflash.formats.files import part_names

Listing = Mapping[str, int]
"""The size of each file, by its path in the repository."""

SIDECARS = ("mtp", "dspark", "dflash", "draft", "eagle3")
"""The kinds of drafter that publishers put beside a model, best first. "draft" does not say which it is."""

_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_EXTRAS = ("chat_template.j*", "generation_config.json", "mask_embedding.pt", "*.index.json", *_TOKENIZER)
# Only llama.cpp's converter reads these.
_CONVERTER_EXTRAS = (
    "*.tiktoken",
    "*processor_config.json",
    "added_tokens.json",
    "hf_quant_config.json",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer.model*",
)
_OLD_TOKENIZER = ("merges.txt", "*vocab*.json", "*vocab*.txt")
_USUAL_TAGS = ("Q4_K_M", "Q8_0")
_QUANT = re.compile(r"(?<![a-z0-9])(?:[it]?q|b?f|fp|mxfp|nvfp)(\d\d?)(?![a-z0-9])", re.IGNORECASE)


def listing(folder: Path) -> Listing:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}


def choose(files: Listing, tag: str, kinds: Sequence[str]) -> list[str]:
    """The files of the first of `kinds` that the repository has; none if it has none.

    A kind is "model" for a GGUF language model, one of `SIDECARS`, "checkpoint", "tokenizer" for a
    checkpoint without its weights, "settings" for its config.json alone, "adapter" for a PEFT adapter,
    "mmproj" for a projector, or "gguf" for any GGUF file in a repository that seems to hold no model.
    `tag` is a quantisation, a GGUF file's path, or empty.
    """
    if tag.endswith(".gguf"):
        return part_names(tag) if tag in files else []
    groups = gguf_groups(files)
    model = _tagged(groups["model"], tag)
    for kind in kinds:
        if kind in ("checkpoint", "tokenizer"):
            found = [] if tag else checkpoint_files(files, weights=kind == "checkpoint")
        elif kind == "settings":
            found = _matching(list(files), "config.json")
        elif kind == "adapter":
            found = [] if tag else adapter_files(files)
        elif kind in (*SIDECARS, "mmproj"):
            found = nearest(groups[kind], model[0] if model else "", tag)
        elif kind == "gguf":
            found = [] if groups["model"] else _tagged([file for k in SIDECARS for file in groups[k]], tag)
        else:
            found = model
        if found:
            return found
    return []


def gguf_groups(files: Listing) -> dict[str, list[str]]:
    """The GGUF models, projectors and each kind of sidecar, by their first parts.

    Files near the top come first. Importance matrices are left out.
    """
    firsts = {part_names(file)[0] for file in files if file.endswith(".gguf") and not _is_accessory(file)}
    sizes = {file: sum(files.get(part, 0) for part in part_names(file)) for file in firsts}
    # Bytes over bits is about proportional to the parameters, whatever the quantisation.
    parameters = {file: size / (_bits(file) or 16) for file, size in sizes.items()}
    most_bytes, most_parameters = max(sizes.values(), default=0), max(parameters.values(), default=0)
    groups: dict[str, list[str]] = {kind: [] for kind in ("model", *SIDECARS)}
    for file in sorted(firsts, key=lambda file: (file.count("/"), file)):
        small = parameters[file] < most_parameters / 2 and sizes[file] < 0.9 * most_bytes
        groups[_kind(file, small)].append(file)
    groups["mmproj"] = sorted(
        file for file in files if fnmatch(PurePosixPath(file).name.lower(), "*mmproj*.gguf")
    )
    return groups


def is_surely_a_model(file: str) -> bool:
    """Whether the name alone shows that a GGUF file is no sidecar."""
    return _kind(file, small=True) == "model"


def nearest(sidecars: list[str], model: str, tag: str) -> list[str]:
    """The parts of the sidecar that goes with a model.

    As in llama.cpp, the nearest folder counts first, then the tag, then the nearest number of bits. Unlike
    there, a sidecar in a folder of its own, such as `MTP/`, is found too.
    """
    above = list(PurePosixPath(model or "model").parents)
    bits = _bits(tag) or _bits(model) or _bits(_USUAL_TAGS[0])

    def distance(file: str) -> tuple[int, bool, int]:
        folder = PurePosixPath(file).parent
        steps = above.index(folder) if folder in above else len(above)
        return steps, not (tag and _has_tag(file, tag)), abs(_bits(file) - bits)

    return part_names(min(sidecars, key=distance)) if sidecars else []


def checkpoint_files(files: Listing, *, weights: bool = True) -> list[str]:
    """The files of a Hugging Face checkpoint. Without `weights`, those of its settings and tokenizer."""
    top = [file for file in files if "/" not in file]
    tensors = _matching(top, "model*.safetensors") or _matching(top, "pytorch_model*.bin")
    if "config.json" not in top or not (tensors if weights else _TOKENIZER[0] in top):
        return []
    parts = [part for file in tensors for part in part_names(file)] if weights else []
    extras = [*_EXTRAS, *(_CONVERTER_EXTRAS if weights else ())]
    extras += () if _TOKENIZER[0] in top else _OLD_TOKENIZER
    # The weights go last, so that an interrupted download never looks complete.
    return list(dict.fromkeys([*_matching(top, *extras), "config.json", *parts]))


def essential(files: Sequence[str]) -> set[str]:
    """A checkpoint that has these of its files in the cache needs no download."""
    return set(files) - set(_matching(list(files), *_CONVERTER_EXTRAS))


def adapter_files(files: Listing) -> list[str]:
    """The settings and the weights of a PEFT adapter."""
    weights = [file for file in ("adapter_model.safetensors", "adapter_model.bin") if file in files]
    return ["adapter_config.json", weights[0]] if weights and "adapter_config.json" in files else []


def _kind(file: str, small: bool) -> str:
    """A whole model may have "MTP" in its name because it includes that layer. Only the size shows that."""
    *folders, name = file.lower().split("/")
    words = re.split(r"[-._ ]", name)
    for kind in "dspark", "dflash", "eagle3":
        if any(word.startswith(kind) for word in [*words, *folders]):
            return kind
    if words[0] == "mtp" or ("mtp" in [*words, *folders] and small):
        return "mtp"
    return "draft" if "draft" in [*words, *folders] and small else "model"


def _is_accessory(file: str) -> bool:
    """A model that was quantised with an importance matrix may say so, but it also names its type."""
    name = PurePosixPath(file).name.lower()
    return "mmproj" in name or name.startswith("imatrix") or ("imatrix" in name and not _bits(file))


def _bits(name: str) -> int:
    """The bits of the last quantisation that a name has, or 0."""
    return int([0, *_QUANT.findall(name)][-1])


def _tagged(models: list[str], tag: str) -> list[str]:
    """Picks as llama.cpp's -hf does: the named quantisation, else Q4_K_M, else Q8_0, else the first file."""
    found = [file for each in ([tag] if tag else _USUAL_TAGS) for file in models if _has_tag(file, each)]
    found += [] if tag else models
    return part_names(found[0]) if found else []


def _has_tag(file: str, tag: str) -> bool:
    # Without the look-behind, F16 would pick BF16.
    return re.search(rf"(?<![a-z0-9]){re.escape(tag)}[.-]", file, re.IGNORECASE) is not None


def _matching(files: list[str], *patterns: str) -> list[str]:
    return sorted(file for file in files if any(fnmatch(file, pattern) for pattern in patterns))
