"""Hub names, against a hub on loopback. The client reads its settings once, so it runs in a child."""

import ast
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from pydflash import formats
from pydflash.formats.hub import is_name
from tests.formats import dialects
from tests.support import drafters, targets, vision

COMMIT = "c" * 40
PROGRAM = """if True:
    import contextlib, io, os, sys
    from pydflash import ModelError, cli, formats
    if "WITHOUT_CONVERTER" in os.environ:
        formats.converter.PACKAGES = ("absent",)
    for request in sys.argv[1:]:
        verb, *words = request.split()
        if verb == "pydflash":
            with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
                cli.main(words)
            print(ascii(text.getvalue()))
            continue
        try:
            print(getattr(formats, f"resolve_{verb}")(*words))
        except (FileNotFoundError, ModelError) as error:
            print(error)
"""
ASK = "pydflash -dev none -t 1 -c 64 -p a -n 1 -no-cnv"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(ConnectionError):
            self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.requests.append(path := unquote(urlsplit(self.path).path))
        owner, name, verb, _, file = [*path.removeprefix("/api/models")[1:].split("/", 4), *[""] * 4][:5]
        repo, body = self.server.root / owner / name, None
        if verb == "tree" and repo.is_dir():
            sizes = {file.relative_to(repo).as_posix(): file.stat().st_size for file in repo.rglob("*.*")}
            entries = [{"type": "file", "path": file, "size": sizes[file], "oid": COMMIT} for file in sizes]
            body = json.dumps(entries).encode()
        elif verb == "resolve" and (repo / file).is_file() and file not in self.server.withheld:
            body = (repo / file).read_bytes()
        asked = (
            body
            and self.server.has_ranges
            and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        )
        self.send_response(404 if body is None else 206 if asked else 200)
        body = body or b""
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        if asked:
            self.send_header("Content-Range", f"bytes {asked[1]}-{asked[2]}/{len(body)}")
            body = body[int(asked[1]) : int(asked[2]) + 1]
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.server.sent[file] += len(body)
        return body

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.home = folder / "repos", folder / "home"
        self.requests, self.withheld = [], []
        self.sent, self.has_ranges = Counter(), True

    def repo(self, name):
        (self.root / name).mkdir(parents=True)
        return self.root / name

    def resolve(self, *requests, **settings):
        environment = {
            key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))
        }
        environment |= settings | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_ETAG_TIMEOUT": "600",  # A busy machine must not look like a hub that is down.
            "HF_HUB_DOWNLOAD_TIMEOUT": "600",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", PROGRAM, *requests]
        return subprocess.check_output(
            command, env=environment, stdin=subprocess.DEVNULL, text=True
        ).splitlines()

    def downloaded(self):
        return {path.name for path in self.home.glob("hub/models--*/snapshots/**/*.*")}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_the_projector_beside_a_model_is_taken_when_images_may_come(hub, tmp_path):
    vision.qwen2vl().save((repo := hub.repo("lab/seeing")) / "tiny-Q8_0.gguf")
    vision.qwen_projector().save(repo / "mmproj-F16.gguf")
    (repo / "mmproj-F32.gguf").write_text("unused")
    (image := tmp_path / "a.png").write_bytes(vision.picture(size=(16, 16)))
    ask = "pydflash -dev none -t 1 -c 128 -p a -n 1 -hf lab/seeing"

    hub.resolve(ask)
    assert hub.downloaded() == {"tiny-Q8_0.gguf"}
    [seen] = hub.resolve(f"{ask} --image {image}")
    assert "images:  mmproj-F16.gguf" in seen and "error" not in seen
    hub.requests.clear()
    assert "images:  mmproj-F16.gguf" in hub.resolve(f"{ask} --image {image}")[0] and not hub.requests


def test_only_what_is_needed_is_downloaded_and_then_no_request_is_made(hub):
    folder = dialects.sharded(drafters.dflash2(), hub.repo("lab/draft"))
    needed = {path.name for path in folder.iterdir()}
    (folder / "optimizer.pt").write_text("unused")
    (hub.repo("lab/gguf") / "tiny-Q4_K_M.gguf").write_text("unused")
    parts = dialects.save_split(targets.tiny(), hub.repo("lab/gguf/F32") / "tiny-F32.gguf", 30)

    requests = ("draft lab/draft", "target lab/gguf:f32")
    draft, target = paths = hub.resolve(*requests)
    assert hub.downloaded() == needed | {part.name for part in parts}
    assert "selector_hidden.weight" in dialects.types(draft)
    assert Path(target).is_relative_to(hub.home)
    assert Path(target).read_bytes() == parts[0].read_bytes()

    hub.requests.clear()
    assert hub.resolve(*requests) == paths
    assert not hub.requests


def test_failures_name_their_cause_and_a_broken_download_is_finished_later(hub):
    dialects.target_folder(targets.tiny().as_checkpoint(), hub.repo("lab/target"))
    (hub.repo("lab/gguf") / "tiny-Q8_0.gguf").write_text("unused")
    hub.withheld = ["model.safetensors"]
    absent, quant, broken = hub.resolve("target lab/absent", "target lab/gguf:Q2_K", "target lab/target")
    assert "lab/absent is not a local path" in absent
    assert "404" in absent
    assert "no Q2_K GGUF file to use; its GGUF files: tiny-Q8_0.gguf" in quant
    assert "model.safetensors" in broken

    hub.withheld = []
    (path,) = hub.resolve("target lab/target")
    assert "tokenizer.chat_template" in dialects.contents(path)[0]


@pytest.mark.parametrize("first", ["target", "draft"])
@pytest.mark.parametrize("draft_name", ["dflash-tiny-Q8_0.gguf", "tiny-DFlash-Q8_0.gguf"])
def test_a_repository_that_holds_a_target_and_its_drafter(first, draft_name, hub):
    repo = hub.repo("lab/both")
    targets.tiny().save(repo / "tiny-Q8_0.gguf")
    dialects.as_llama_cpp(drafters.dflash()).save(repo / draft_name)
    roles = [first, *{"target", "draft"} - {first}]
    paths = hub.resolve(*(f"{role} lab/both" for role in roles))
    found = {role: Path(path).name for role, path in zip(roles, paths, strict=True)}
    assert found == {"target": "tiny-Q8_0.gguf", "draft": draft_name}


def test_the_file_that_is_named_is_the_one_that_is_loaded(hub):
    repo = hub.repo("lab/gguf")
    (repo / "old").mkdir()
    names = ["old/tiny-Q4_0.gguf", "tiny-mtp-Q6_K.gguf", "tiny-Q5_K_M-imatrix.gguf", "tiny-Q4_0.gguf"]
    for name in names:
        targets.tiny().save(repo / name)
    tags = [*names[:3], "Q4_0", "Q6_K", "Q5_K_M"]  # The cache has the old Q4_0 when that tag is asked for.
    *paths, absent = hub.resolve(*(f"target lab/gguf:{tag}" for tag in [*tags, "new/tiny-Q4_0.gguf"]))
    assert [path.partition(f"{COMMIT}/")[2] for path in paths] == [*names, *names[1:3]]
    assert "has no file new/tiny-Q4_0.gguf" in absent


def test_the_drafter_comes_from_the_targets_repository_or_its_own(hub):
    repo, hybrid = hub.repo("lab/all"), targets.tiny(targets.HYBRID)
    hybrid.save(repo / "tiny-Q8_0.gguf")
    targets.mtp_layer_alone(targets.with_mtp_layer(hybrid)).save(repo / "mtp-tiny-Q8_0.gguf")
    dialects.as_llama_cpp(drafters.dflash()).save(repo / "dflash-tiny-Q8_0.gguf")
    for name in "mtp-tiny-BF16.gguf", "dflash-tiny-BF16.gguf":
        (repo / name).write_text("unused")
    flags = {
        "--spec-type draft-dflash": "dflash-tiny-Q8_0.gguf (dflash,",
        "--spec-type draft-mtp": "mtp-tiny-Q8_0.gguf (mtp,",
        "-hfd lab/all": "mtp-tiny-Q8_0.gguf (mtp,",
        "-hfd lab/all --spec-type draft-dflash": "dflash-tiny-Q8_0.gguf (dflash,",
        "-hfd lab/all -md dflash-tiny-Q8_0.gguf": "dflash-tiny-Q8_0.gguf (dflash,",
    }
    for _ in range(2):
        hub.requests.clear()
        said = hub.resolve(*(f"{ASK} -hf lab/all {each}" for each in flags))
        assert [re.search(r"drafter: (\S+ \S+)|$", text)[1] or text for text in said] == [*flags.values()]
    assert not hub.requests
    assert hub.downloaded() == {"tiny-Q8_0.gguf", "mtp-tiny-Q8_0.gguf", "dflash-tiny-Q8_0.gguf"}


def test_a_gguf_file_is_loaded_and_a_checkpoint_is_converted(hub, tmp_path):
    repo = dialects.target_folder(targets.tiny().as_checkpoint(), hub.repo("lab/both"))
    targets.tiny().save(repo / "tiny-F32.gguf")
    hub.resolve("target lab/both")
    assert hub.downloaded() == {"tiny-F32.gguf"}
    assert "wrote" in hub.resolve(f"pydflash convert lab/both -o {tmp_path}/out.gguf")[0]


def weights(hub):
    return {name for name in hub.downloaded() if name.endswith((".gguf", ".safetensors", ".bin"))}


def test_what_would_be_refused_is_not_downloaded(hub):
    folder = dialects.target_folder(targets.tiny().as_checkpoint(), hub.repo("lab/other"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "other"}))
    shutil.copy(folder / "config.json", hub.repo("lab/pickle"))
    (hub.root / "lab/pickle/pytorch_model.bin").write_text("unused")
    broken = targets.tiny()
    broken.metadata["llama.block_count"] = 5
    broken.save(hub.repo("lab/broken") / "tiny.gguf")
    targets.tiny().save(hub.repo("lab/target") / "tiny.gguf")
    drafters.dflash2(hidden=64).save(hub.repo("lab/narrow"))
    causes = {
        "-hf lab/other": "error: lab/other: model_type 'other'",
        "-hf lab/pickle": "error: lab/pickle: model_type 'other'",
        "-hf lab/broken": "error: lab/broken/tiny.gguf: ",
        "-hf lab/target -hfd lab/narrow": "hidden size is 64, but the target's is 128",
        "-hf lab/target --spec-type draft-dspark": "lab/target comes with no dspark drafter",
        "-hf lab/target -hfd lab/target --spec-type draft-dspark": "the drafter is a language model",
    }
    said = hub.resolve(*(f"{ASK} {each}" for each in causes), WITHOUT_CONVERTER="1")
    for text, cause in zip(said, causes.values(), strict=True):
        assert cause in text.replace("\\'", "'")
    assert not weights(hub)


def test_a_preview_does_not_compare_weights_with_the_hole_after_them(hub):
    model = drafters.arctic("mlp", width=96)
    copied = [name for name in model.tensors if "head.0." in name]
    model.tensors |= {name.replace("head.0.", "head.1."): model.tensors[name].copy() for name in copied}
    model.save(hub.repo("lab/tied"))
    (path,) = hub.resolve("draft lab/tied")
    assert copied and formats.describe(path).kind == "arctic"


@pytest.mark.parametrize("has_ranges", [True, False])
def test_info_reads_only_headers(hub, has_ranges):
    hub.has_ranges, target = has_ranges, targets.tiny()
    target.metadata["general.description"] = "x" * 300_000  # The header takes several requests.
    file = target.save(hub.repo("lab/target") / "tiny.gguf")
    folder = dialects.sharded(drafters.dflash2(), hub.repo("lab/draft"))
    dialects.target_folder(targets.tiny().as_checkpoint(), hub.repo(formats.DEFAULT_TARGET))
    lines = ["lab/target lab/draft", "-hf lab/target -hff tiny.gguf", formats.DEFAULT_TARGET]
    said = hub.resolve(*(f"pydflash info --json {line}" for line in lines))
    pair, alone, default = (json.loads(ast.literal_eval(text)) for text in said)
    assert (pair["fits"], pair["memory"]) == (True, formats.fit(file, folder).memory)
    assert (alone["path"], pair["draft"]["path"]) == ("lab/target/tiny.gguf", "lab/draft")
    assert next(iter(default["types"])) == "Q8_0"
    assert not weights(hub)
    if has_ranges:
        assert hub.sent["tiny.gguf"] == 1 << 19 < file.stat().st_size


def test_offline_mode_says_so(hub):
    (message,) = hub.resolve("draft lab/draft", HF_HUB_OFFLINE="1")
    assert "offline" in message.lower()
    assert not hub.requests


@pytest.mark.parametrize("name", ["models/x.gguf", "./lab/x", "../x", "/lab/x", "a/b/c", "x", "~/x", "a b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name):
    assert not is_name(name)
