"""Hub names, against a hub on loopback. The client reads its settings once, so it runs in a child."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from pydflash.formats.hub import choose, is_name
from tests.formats import dialects
from tests.support import drafters, targets

COMMIT = "c" * 40
PROGRAM = """if True:
    import sys
    from pydflash import formats
    for request in sys.argv[1:]:
        role, name = request.split()
        try:
            print(getattr(formats.resolve, f"resolve_{role}")(name))
        except FileNotFoundError as error:
            print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.requests.append(path := unquote(urlsplit(self.path).path))
        owner, name, verb, _, file = [*path.removeprefix("/api/models")[1:].split("/", 4), *[""] * 4][:5]
        repo, body = self.server.root / owner / name, None
        if verb == "tree" and repo.is_dir():
            files = [file.relative_to(repo).as_posix() for file in repo.rglob("*.*")]
            body = json.dumps([{"type": "file", "path": file, "size": 1, "oid": COMMIT} for file in files])
            body = body.encode()
        elif verb == "resolve" and (repo / file).is_file() and file not in self.server.withheld:
            body = (repo / file).read_bytes()
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body := body or b"")))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.home = folder / "repos", folder / "home"
        self.requests, self.withheld = [], []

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
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", PROGRAM, *requests]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    def downloaded(self):
        return {path.name for path in self.home.glob("hub/models--*/snapshots/**/*.*")}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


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


def test_an_mtp_layer_is_found_in_its_targets_repository(hub):
    repo, hybrid = hub.repo("lab/mtp"), targets.tiny(targets.HYBRID)
    hybrid.save(repo / "tiny-F32.gguf")
    targets.mtp_layer_alone(targets.with_mtp_layer(hybrid)).save(repo / "mtp-tiny-Q8_0.gguf")
    (repo / "mtp-tiny-BF16.gguf").write_text("unused")
    (path,) = hub.resolve("mtp lab/mtp:F32")
    assert Path(path).name == "mtp-tiny-Q8_0.gguf"
    assert hub.downloaded() == {"tiny-F32.gguf", "mtp-tiny-Q8_0.gguf"}
    hub.requests.clear()
    assert hub.resolve("mtp lab/mtp:F32") == [path]
    assert not hub.requests


def test_offline_mode_says_so(hub):
    (message,) = hub.resolve("draft lab/draft", HF_HUB_OFFLINE="1")
    assert "offline" in message.lower()
    assert not hub.requests


@pytest.mark.parametrize(
    ("quant", "role", "chosen"),
    [
        ("", "target", ["m-Q4_K_M.gguf"]),
        ("f16", "target", ["m-F16.gguf"]),
        ("Q8_0", "target", ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]),
        ("Q4_K", "target", []),
        ("", "drafter", ["dflash-m-Q8_0.gguf"]),
    ],
)
def test_which_gguf_file_is_chosen(quant, role, chosen):
    tags = ["BF16", "F16", "Q4_K_M", "Q8_0-00002-of-00002", "Q8_0-00001-of-00002"]
    files = ["a-mmproj-F16.gguf", "dflash-m-Q8_0.gguf", "config.json", *(f"m-{tag}.gguf" for tag in tags)]
    assert choose(files, quant, role) == chosen


@pytest.mark.parametrize("name", ["models/x.gguf", "./lab/x", "../x", "/lab/x", "a/b/c", "x", "~/x", "a b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name):
    assert not is_name(name)
