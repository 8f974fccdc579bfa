"""Finds `repo[:quant]` in the Hugging Face cache, or downloads it there."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from pydflash.formats.check import DRAFTERS, Role
from pydflash.formats.files import naming, part_names
from pydflash.formats.header import read_header

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_EXTRAS = ("chat_template.j*", "generation_config.json", "mask_embedding.pt", "*.index.json", *_TOKENIZER)
_COMPANIONS = ("mmproj", "imatrix", "mtp-", "eagle3-")
_USUAL_TAGS = ["Q4_K_M", "Q8_0", ""]
_DRAFTER_NAME = re.compile("dflash-|dspark-", re.IGNORECASE)


def is_name(model: str) -> bool:
    return _NAME.fullmatch(model) is not None and not model.endswith((".gguf", ".safetensors"))


def fetch(name: str, role: Role) -> Path:
    """The model's folder, or its first GGUF file. A complete copy in the cache is used with no request."""
    repo, _, quant = name.partition(":")
    snapshot, present = _cached_files(repo)
    wanted = choose(present, quant, role)
    if snapshot is None or not wanted or not set(wanted) <= set(present):
        snapshot, wanted = _download(repo, quant, role, _listing(repo))
    elif _has_the_other_role(snapshot / wanted[0], role):
        # A repository may hold both a target and a drafter, of which only one has been downloaded.
        try:
            files = _listing(repo)
        except FileNotFoundError as error:
            warnings.warn(f"{error}; so the {role} is taken to be {wanted[0]}, from the cache", stacklevel=2)
        else:
            if choose(files, quant, role) != wanted:
                snapshot, wanted = _download(repo, quant, role, files)
    return snapshot / wanted[0] if wanted[0].endswith(".gguf") else snapshot


def fetch_mtp(name: str) -> Path | None:
    """The `mtp-*.gguf` file of a target's repository, if it has one."""
    repo, _, quant = name.partition(":")
    snapshot, present = _cached_files(repo)
    if snapshot is None or not (wanted := choose_mtp(present, quant)) or not set(wanted) <= set(present):
        if not (wanted := choose_mtp(_listing(repo), quant)):
            return None
        snapshot = _download_files(repo, wanted)
    return snapshot / wanted[0]


def choose_mtp(files: list[str], quant: str) -> list[str]:
    """The target's quantisation if the layer comes in it."""
    layers = [file for file in _matching(files, "*.gguf") if _named(file, "mtp-")]
    return _tagged(layers, [quant, *_USUAL_TAGS] if quant else _USUAL_TAGS)


def choose(files: list[str], quant: str, role: Role) -> list[str]:
    """Which of a repository's files a model needs; none if they hold no model."""
    return (checkpoint_files(files, role) if not quant else []) or _gguf(files, quant, role)


def checkpoint_files(files: list[str], role: Role) -> list[str]:
    top = [file for file in files if "/" not in file]
    weights = _matching(top, "model*.safetensors") or _matching(top, "pytorch_model*.bin")
    if "config.json" not in top or not (_TOKENIZER[0] in top if role == "tokenizer" else weights):
        return []
    required = _TOKENIZER if role in ("target", "tokenizer") else ()
    parts = [] if role == "tokenizer" else [part for file in weights for part in part_names(file)]
    # Optional files go first, so that an interrupted download never looks complete.
    extras = [file for file in _matching(top, *_EXTRAS) if file not in required]
    return list(dict.fromkeys([*extras, "config.json", *required, *parts]))


def gguf_models(files: list[str]) -> list[str]:
    return [file for file in _matching(files, "*.gguf") if not _named(file, *_COMPANIONS)]


def _gguf(files: list[str], quant: str, role: Role) -> list[str]:
    """Picks as llama.cpp's -hf does: the named quantisation, else Q4_K_M, else Q8_0, else the first file."""
    models = gguf_models(files)
    drafters = [file for file in models if _DRAFTER_NAME.search(Path(file).name)]
    others = [file for file in models if file not in drafters]
    models = (drafters or others) if role in ("drafter", "any") else (others or drafters)
    return _tagged(models, [quant] if quant else _USUAL_TAGS)


def _tagged(models: list[str], tags: list[str]) -> list[str]:
    for tag in tags:
        for file in models:
            # Without the look-behind, F16 would pick BF16.
            if not tag or re.search(rf"(?<![a-z0-9]){re.escape(tag)}[.-]", file, re.IGNORECASE):
                return part_names(file)
    return []


def _matching(files: list[str], *patterns: str) -> list[str]:
    return sorted(file for file in files if any(fnmatch(file, pattern) for pattern in patterns))


def _named(file: str, *words: str) -> bool:
    return any(word in Path(file).name for word in words)


def _cached_files(repo: str) -> tuple[Path | None, list[str]]:
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    if not (ref := root / "refs" / "main").is_file():
        return None, []
    snapshot = root / "snapshots" / ref.read_text().strip()
    return snapshot, [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]


def _has_the_other_role(path: Path, role: Role) -> bool:
    if path.suffix != ".gguf" or role == "any":
        return False
    with naming(path):
        return (read_header(path).architecture in DRAFTERS) != (role == "drafter")


def _listing(repo: str) -> list[str]:
    import huggingface_hub

    with _failing_as(f"{repo} is not a local path, and looking it up on the hub failed"):
        return huggingface_hub.list_repo_files(repo)


def _download(repo: str, quant: str, role: Role, files: list[str]) -> tuple[Path, list[str]]:
    wanted = [file for file in choose(files, quant, role) if file in files]
    if not wanted:
        missing = f"{quant} GGUF file" if quant else "GGUF file or checkpoint"
        offered = ", ".join(_matching(files, "*.gguf")) or "none"
        raise FileNotFoundError(f"{repo} has no {missing} to use; its GGUF files: {offered}")
    return _download_files(repo, wanted), wanted


def _download_files(repo: str, wanted: list[str]) -> Path:
    """Returns the snapshot's folder."""
    import huggingface_hub

    for file in wanted:
        with _failing_as(f"downloading {file} from {repo} failed"):
            path = Path(huggingface_hub.hf_hub_download(repo, file))
    return path.parents[file.count("/")]


@contextmanager
def _failing_as(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Connection errors have the types of whichever HTTP library the client uses.
        raise FileNotFoundError(f"{message}: {' '.join(str(error).split())}") from error
