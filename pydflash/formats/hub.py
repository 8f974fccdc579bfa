"""Finds `repo[:quant]` or `repo:file.gguf` in the Hugging Face cache, or downloads it there."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydflash.errors import ModelError
from pydflash.formats import header, repository
from pydflash.formats.cache import cache_dir, temporary_folder
from pydflash.formats.repository import Listing

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.safetensors)(:[\w.-]+|:.+\.gguf)?", re.ASCII)
_FIRST_BYTES = 1 << 17

Choose = Callable[[Listing], list[str]]


@dataclass(frozen=True)
class HubModel:
    """The files of one model in a repository."""

    repo: str
    files: tuple[str, ...]
    downloaded: Path | None
    """Its folder or first GGUF file in the cache, if all its files are there."""

    @property
    def name(self) -> str:
        return f"{self.repo}:{self.files[0]}" if self.files[0].endswith(".gguf") else self.repo

    @property
    def is_pickle(self) -> bool:
        return self.files[-1].endswith(".bin")


def is_name(model: str) -> bool:
    return _NAME.fullmatch(model) is not None


def find(name: str, kinds: Sequence[str]) -> HubModel:
    """The first of `kinds`, as `repository.choose` names them, that the repository has."""
    repo, _, tag = name.partition(":")

    def choose(files: Listing) -> list[str]:
        return repository.choose(files, tag, kinds)

    def is_settled(files: Sequence[str]) -> bool:
        """Whether a choice among the cached files alone can be trusted."""
        if not files[0].endswith(".gguf"):
            return kinds[0] != "model" or "tokenizer.json" in files
        is_model = kinds[0] == "model" and repository.is_surely_a_model(files[0])
        return tag.endswith(".gguf") or (is_model and bool(tag))

    model, files = _find(repo, choose, is_settled)
    if model is None:
        missing = f"file {tag}" if tag.endswith(".gguf") else f"{tag} GGUF file" if tag else "model"
        offered = ", ".join(sorted(file for file in files if file.endswith(".gguf"))) or "none"
        raise FileNotFoundError(f"{repo} has no {missing} to use; its GGUF files: {offered}")
    return model


def find_sidecar(target: HubModel, kinds: Sequence[str], tag: str) -> HubModel | None:
    """The drafter of the first of these kinds that lies beside a target."""

    def choose(files: Listing) -> list[str]:
        groups = repository.gguf_groups(files)
        sidecars = next((groups[kind] for kind in kinds if groups.get(kind)), [])
        return repository.nearest(sidecars, target.files[0], tag)

    return _find(target.repo, choose, lambda _: False)[0]


def find_projector(target: HubModel) -> HubModel | None:
    """The projector beside a GGUF target that `find` gave. Only what that has learned is used: no request."""
    snapshot, present = _cached_files(target.repo)
    projectors = repository.gguf_groups(_saved_listing(target.repo) or present)["mmproj"]
    if not (files := repository.nearest(projectors, target.files[0], "")):
        return None
    return HubModel(
        target.repo, tuple(files), snapshot / files[0] if snapshot and files[0] in present else None
    )


def download(model: HubModel) -> Path:
    """The model's folder, or its first GGUF file."""
    paths = [_download(model.repo, file) for file in model.files]
    return paths[0] if paths[0].suffix == ".gguf" else paths[0].parent


@cache
def preview(model: HubModel) -> Path:
    """Like `download`, but files of weights have only their headers, and a hole in place of the rest.

    A pickle has no header, so it is left out. The files last as long as the process.
    """
    folder = _previews() / model.repo
    for file in model.files:
        if ".." in Path(file).parts or os.path.isabs(file):
            raise ModelError(f"{model.repo} lists a file outside itself: {file}")
        (path := folder / file).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if path.suffix in (".gguf", ".safetensors"):
            start, size = _header(model.repo, file)
            path.write_bytes(start)
            os.truncate(path, size)
        elif path.suffix != ".bin":
            path.symlink_to(_download(model.repo, file).absolute())
    return folder / model.files[0] if model.files[0].endswith(".gguf") else folder


def shown(path: Path) -> Path:
    """A preview is shown as `owner/repo/file`."""
    return path.relative_to(_previews()) if _has_previews() and path.is_relative_to(_previews()) else path


@contextmanager
def showing_previews() -> Iterator[None]:
    """Errors that are raised inside name a preview as `shown` does."""
    try:
        yield
    except (ModelError, FileNotFoundError) as error:
        if not _has_previews() or (prefix := f"{_previews()}/") not in str(error):
            raise
        raise type(error)(str(error).replace(prefix, "")) from None


@cache
def _previews() -> Path:
    return temporary_folder() / "hub"


def _has_previews() -> bool:
    return _previews.cache_info().currsize > 0


def _find(
    repo: str, choose: Choose, is_settled: Callable[[Sequence[str]], bool]
) -> tuple[HubModel | None, Listing]:
    """A repository's listing is saved, so that a model that has been downloaded needs no request."""
    from huggingface_hub import constants

    snapshot, present = _cached_files(repo)

    def chosen(files: Listing) -> HubModel | None:
        if not (wanted := choose(files)):
            return None
        if files is not present and not wanted[0].endswith(".gguf"):
            wanted = [file for file in wanted if file in files]  # Some publishers count their shards from 0.
        whole = snapshot and snapshot / (wanted[0] if wanted[0].endswith(".gguf") else "")
        return HubModel(
            repo, tuple(wanted), whole if present.keys() >= repository.essential(wanted) else None
        )

    saved = _saved_listing(repo)
    if (model := chosen(saved or present)) and model.downloaded and (saved or is_settled(model.files)):
        return model, present
    try:
        files = _listing(repo)
    except FileNotFoundError as error:
        if not (model := chosen(present)) or not model.downloaded:
            raise
        if not constants.HF_HUB_OFFLINE:
            warnings.warn(f"{error}; so {model.name} is taken from the cache", stacklevel=2)
        return model, present
    return chosen(files), files


def _cached_files(repo: str) -> tuple[Path | None, Listing]:
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    if not (ref := root / "refs" / "main").is_file():
        return None, {}
    snapshot = root / "snapshots" / ref.read_text().strip()
    files = filter(Path.is_file, snapshot.rglob("*"))
    return snapshot, {file.relative_to(snapshot).as_posix(): file.stat().st_size for file in files}


def _listing_path(repo: str) -> Path:
    return cache_dir() / "listings" / f"{repo.replace('/', '--')}.json"


def _saved_listing(repo: str) -> Listing:
    try:
        return dict(json.loads(_listing_path(repo).read_bytes()))
    except (OSError, ValueError):
        return {}


def _listing(repo: str) -> Listing:
    from huggingface_hub import list_repo_tree
    from huggingface_hub.hf_api import RepoFile

    with _failing_as(f"{repo} is not a local path, and looking it up on the hub failed"):
        entries = list_repo_tree(repo, recursive=True)
        files = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
    with suppress(OSError):  # Without the saved listing, the next run asks again.
        (path := _listing_path(repo)).parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)  # The repository may be private.
        path.write_text(json.dumps(files))
    return files


def _download(repo: str, file: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    with _failing_as(f"downloading {file} from {repo} into {constants.HF_HUB_CACHE} (HF_HUB_CACHE) failed"):
        return Path(hf_hub_download(repo, file))


def _header(repo: str, file: str) -> tuple[bytes, int]:
    """The start of a GGUF or safetensors file, at least to the end of its header, and the file's size."""
    start, size = _extended(repo, file, b"", _FIRST_BYTES)
    if file.endswith(".gguf"):
        while len(start) < min(size, header.MAX_BYTES) and header.is_cut_short(start):
            start, size = _extended(repo, file, start, 2 * len(start))
        return start, size
    length = 8 + int.from_bytes(start[:8], "little")
    if len(start) < length <= min(size, header.MAX_BYTES):
        start, size = _extended(repo, file, start, length)
    # Tensors that must agree, such as tied ones, would not if the hole began among them.
    return start[:length], size


def _extended(repo: str, file: str, start: bytes, length: int) -> tuple[bytes, int]:
    """A file's first `length` bytes, of which `start` are known, and its size."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Range": f"bytes={len(start)}-{length - 1}"}
    headers["Accept-Encoding"] = "identity"
    url, timeout = hf_hub_url(repo, file), constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        _failing_as(f"reading {file} from {repo} failed"),
        get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as reply,
    ):
        if reply.status_code in (401, 403):
            raise PermissionError(f"the hub answered {reply.status_code}; give a token that has access to it")
        reply.raise_for_status()
        # A mirror may ignore the range, and begin to send the whole file.
        partial = reply.status_code == 206
        size = int(reply.headers["Content-Range" if partial else "Content-Length"].rpartition("/")[2])
        data = bytearray(start if partial else b"")
        for chunk in reply.iter_bytes():
            data += chunk
            if len(data) >= length:
                break
        if len(data) < min(length, size):
            raise EOFError("the reply was cut short")
    return bytes(data[:length]), size


@contextmanager
def _failing_as(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Connection errors have the types of whichever HTTP library the client uses.
        raise FileNotFoundError(f"{message}: {' '.join(str(error).split())}") from error
