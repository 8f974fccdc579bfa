"""Images in the server's three chat APIs and in the command."""

import base64
import io
import json
import sys

import pytest

from pydflash.cli import main
from tests.server.servers import threaded
from tests.support.vision import asking, data_url, picture

FILE, SECOND = picture(), picture(1)
BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()},
}
PART = {"type": "input_image", "image_url": data_url(FILE), "detail": "auto"}
BRIEF = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def server(models):
    pytest.importorskip("fastapi")
    with threaded(models.load("qwen3vl")) as client:
        yield client


def test_the_three_apis_give_pythons_answer(server, generator):
    expected = generator.chat([asking(FILE, "What?")], **BRIEF)
    tokens = expected.output.stats.prompt_tokens

    chat = server.post("/v1/chat/completions", messages=[asking(FILE, "What?")], **BRIEF)
    assert (chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]) == (
        expected.content,
        tokens,
    )

    turns = [{"role": "user", "content": [BLOCK, {"type": "text", "text": "What?"}]}]
    assert server.post("/v1/messages", messages=turns, **BRIEF)["content"][0]["text"] == expected.content
    assert server.post("/v1/messages/count_tokens", messages=turns)["input_tokens"] == tokens

    items = [{"role": "user", "content": [PART, {"type": "input_text", "text": "What?"}]}]
    response = server.post("/v1/responses", input=items, temperature=0, max_output_tokens=8)
    assert response["output"][0]["content"][0]["text"] == expected.content
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == tokens - 1


def test_an_image_in_a_tools_result_is_read(server):
    ask = {"role": "user", "content": "Look."}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [BLOCK]}
    counts = [
        server.post(path, **body)["input_tokens"]
        for path, body in {
            "/v1/chat/completions/input_tokens": {"messages": [ask, asking(FILE) | {"role": "tool"}]},
            "/v1/messages/count_tokens": {"messages": [ask, {"role": "user", "content": [result]}]},
            "/v1/responses/input_tokens": {
                "input": [ask, {"type": "function_call_output", "output": [PART]}]
            },
        }.items()
    ]
    assert counts == [len(server.generator.encode([ask, asking(FILE) | {"role": "tool"}]))] * 3


def test_what_the_server_says_of_images(server):
    assert server.call("/props")[1]["modalities"]["vision"]
    assert "a<__media__>b" in server.post("/apply-template", messages=[asking("a", FILE, "b")])["prompt"]
    # The characters of an image's data are no part of the prompt's length.
    server.post("/v1/chat/completions", messages=[asking(FILE + bytes(1 << 20))], **BRIEF)


def test_a_client_reads_no_file_and_starts_no_download(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    for part, cause in (
        ({"type": "image", "path": str(path)}, "expected a data:"),
        ({"type": "image_url", "image_url": {"url": path.as_uri()}}, "URLs are off"),
        ({"type": "image_url", "image_url": {"url": f"{server.url}/health"}}, "downloads are off"),
        ({"type": "image_url", "image_url": {"url": data_url(FILE[:60])}}, "damaged"),
        ({"type": "image_url", "image_url": {"url": 1}}, "not int"),
        (asking(picture(size=(400, 400)))["content"][0], "exceeds the available context size"),
    ):
        status, answer = server.call(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": [part]}]}
        )
        assert status == 400 and cause in answer["error"]["message"]


@pytest.fixture
def command(models, tmp_path, monkeypatch, capfd):
    target, projector = models.files("qwen3vl")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(FILE)
    (tmp_path / "b, c.png").write_bytes(SECOND)

    def command(*words, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        usual = "-m", target, "--mmproj", projector, "-dev", "none", "-t", 1, "-c", 512, "--temp", 0, "-n", 8
        status = main(list(map(str, [*usual, "--json", *words])))
        out, err = capfd.readouterr()
        return [json.loads(line) for line in out.splitlines()] if status == 0 else err

    return command


def test_the_command_takes_images(command, generator):
    [answer] = command("--image", "a.png,a.png", "--image", "b, c.png", "-p", "What?")
    assert answer["tokens"] == generator.generate([asking(FILE, FILE, SECOND, "What?")], **BRIEF).tokens
    assert "no projector" in command("--image", "a.png", "--no-mmproj", "-p", "What?")
    assert "absent.png" in command("--image", "absent.png", "-p", "What?")


def test_the_chat_keeps_its_images(command, generator):
    first, second, third = command(
        "-cnv", "--image", "a.png", stdin="What?\nWhy?\n/image 'b, c.png'\nAnd this?\n"
    )
    assert [own["stats"]["encoded_images"] for own in (first, second, third)] == [1, 0, 1]
    answers = ({"role": "assistant", "content": own["text"]} for own in (first, second))
    chat = [asking(FILE, "What?"), next(answers), asking("Why?"), next(answers), asking(SECOND, "And this?")]
    assert third["tokens"] == generator.generate(chat, **BRIEF).tokens
