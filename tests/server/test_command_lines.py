"""Command lines that llama.cpp's users have posted, with tiny models in place of theirs."""

import json

import pytest

from pydflash.cli import main
from tests.server import models
from tests.server.servers import process
from tests.support import drafters, targets, vision

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "ignore_eos": True}


@pytest.mark.slow
@pytest.mark.parametrize("number", range(20))
def test_a_posted_line_starts_and_answers(number, shared, files, tmp_path, capfd):
    line = json.loads((shared / "users" / "command_lines.json").read_text())[number]
    (tmp_path / "template").write_text(models.TEMPLATES["json"])
    target, draft = files["tagged"], files["draft"]
    if {"mtp", "draft-mtp"} & set(line["args"]):
        target = targets.with_mtp_layer(targets.tiny(targets.HYBRID)).save(tmp_path / "mtp.gguf")
    elif "draft-dspark" in line["args"]:
        draft = drafters.dspark().save(tmp_path / "dspark")
    elif "ordinary model" in line["source"]:
        target, draft = (targets.tiny(layers=n).save(tmp_path / f"{n}.gguf") for n in (4, 1))
    elif "MMPROJ" in line["args"]:
        target = vision.qwen3vl(deepstack=0).save(tmp_path / "vision.gguf")
    paths = {
        "TARGET": target,
        "DRAFT": draft,
        "MMPROJ": vision.qwen_projector().save(tmp_path / "mmproj.gguf"),
        "TEMPLATE": tmp_path / "template",
    }
    words = [str(paths.get(word, word)) for word in line["args"]]
    if line["program"] == "llama-server":
        with process(*words, "--port", 0) as client:
            assert client.post("/v1/chat/completions", **HELLO)["usage"]["completion_tokens"] == 4
    else:
        assert main([*words, "-n", "4", "-p", "Hello"]) == 0
        assert "4 tokens" in capfd.readouterr().err
