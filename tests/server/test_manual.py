"""The manual's examples and names, and the benchmark that gives its figures."""

import json
import re
import sys

import pytest

from tests.support.benchmarks import ROOT, figures

MANUAL = "".join((ROOT / "docs" / f"{page}.md").read_text("utf-8") for page in ("server", "api", "tools"))
USUAL_URL = "http://127.0.0.1:9931"


def test_the_python_example(server, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    pytest.importorskip("openai")
    [example] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert USUAL_URL in example
    exec(example.replace(USUAL_URL, server.url), {})
    assert re.search(r"\n\d+ of [1-9]\d* drafted tokens were right\n$", capsys.readouterr().out)


def test_the_curl_example(server):
    [(path, body)] = re.findall(rf"curl {USUAL_URL}(\S+) -d '(.*)'", MANUAL)
    status, events = server.call(path, body, {"Content-Type": "application/x-www-form-urlencoded"})
    assert status == 200
    assert json.loads(events.rpartition("data: ")[2])["stop"]


def test_it_names_every_field_and_metric(server):
    from pydflash.server.chat_request import ChatRequest
    from pydflash.server.completions import CompletionBody
    from pydflash.server.infill import InfillBody
    from pydflash.server.messages import MessagesBody
    from pydflash.server.responses_input import ResponsesBody

    bodies = ChatRequest, CompletionBody, InfillBody, MessagesBody, ResponsesBody
    fields = {name for body in bodies for name in body.model_fields}
    metrics = set(re.findall(r"# TYPE (\S+)", server.call("/metrics")[1]))
    assert fields | metrics <= set(re.findall(r"`([\w:]+)[`.]", MANUAL))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_benchmark(files):
    models = ["-m", files["plain"], "-md", files["draft"], "-dev", "cpu", "-t", 1, "-c", 256]
    sizes = ["--requests", 10, "--prompt-tokens", 100, "--tokens", 4, "--repeats", 1, "--moments", 1]
    results = figures("serving.py", *models, *sizes)
    assert [row["requests"] for row in results["memory"]] == [2, 4, 6, 8, 10]
    assert [row["cached tokens"] for row in results["prefix"]] == [0, 99]
    assert [row["speculation"] for row in results["streaming"]] == ["auto", "chain", "off"]
    assert len(results["waits"]) == 6 and results["waits"][0]["% of the prompt's time"] == pytest.approx(100)
