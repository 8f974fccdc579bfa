"""The flags, and how the process starts."""

import socket
from contextlib import closing

import pytest

from pydflash.cli import main
from tests.server.servers import process

HELLO = [{"role": "user", "content": "Hello"}]
PAGE = "https://page.example"


@pytest.fixture(scope="module")
def guarded(files, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("# ours\nthird\n")
    flags = ["--api-key", "first,second", "--api-key-file", keys, "--cors-origins", PAGE, "--max-body", 999]
    defaults = ["-a", "owner/name", "-n", 9, "--temp", 0, "--reasoning", "off", "--metrics"]
    with process("-m", files["plain"], *flags, *defaults) as client:
        yield client


def test_keys(guarded):
    openai = pytest.importorskip("openai")
    for key in ("first", "second", "third"):
        assert guarded.openai(key).models.retrieve("owner/name").id == "owner/name"
    for key in ("firs", "first,second", "# ours"):
        with pytest.raises(openai.AuthenticationError):
            guarded.openai(key).chat.completions.create(model="any", messages=HELLO)


def test_one_keys_text_is_hidden_from_another(guarded):
    def figures(key):
        body = {"prompt": "A secret, and more", "n_predict": 40, "ignore_eos": True, "speculation": "tree"}
        timings = guarded.call("/completion", body, {"X-Api-Key": key})[1]["timings"]
        return timings["cache_n"], timings["draft_n"], timings["draft_n_accepted"]

    cold = figures("second")
    cached, _, accepted = figures("second")
    assert cached > cold[0] == 0 and accepted > cold[2]
    assert figures("third") == cold


def test_it_has_four_slots_where_they_fit(guarded):
    assert len(guarded.call("/slots", headers={"X-Api-Key": "first"})[1]) == 4


def test_only_health_needs_no_key(guarded):
    statuses = [guarded.call(path)[0] for path in ("/health", "/metrics", "/v1/models", "/tokenize")]
    assert statuses == [200, 401, 401, 401]
    assert guarded.call("/metrics", headers={"X-Api-Key": "first"})[0] == 200
    assert guarded.call("/metrics", headers={"Authorization": "Bearer é"})[0] == 401


@pytest.mark.filterwarnings("ignore:deprecated")
def test_sampling_flags_are_defaults(guarded, plain):
    client = guarded.openai("first")
    reply = client.chat.completions.create(model="any", messages=HELLO)
    assert reply.choices[0].message.content == plain.generate(HELLO, max_tokens=9, temperature=0).text
    reply = client.completions.create(model="any", prompt="a", max_tokens=20, temperature=1, seed=1)
    assert reply.choices[0].text == plain.generate("a", max_tokens=20, temperature=1, seed=1).text


def test_a_named_page_may_call(guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert guarded.call("/completion", headers=asking | {"Origin": PAGE}, method="OPTIONS")[0] == 200
    with closing(guarded.send("/v1/models", headers={"Origin": PAGE, "X-Api-Key": "first"})) as connection:
        response = connection.getresponse()
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, PAGE)
    assert guarded.call("/v1/models", headers={"Origin": PAGE + ".other", "X-Api-Key": "first"})[0] == 403


def test_the_body_limit_is_exact(guarded):
    def status(size):
        return guarded.call("/tokenize", b'{"content": "a"}'.ljust(size), {"X-Api-Key": "first"})[0]

    assert (status(999), status(1000)) == (200, 413)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--port", "70000"], 1, "at most 65535"),
        (["--host", " ,"], 1, "at least one address"),
        (["--max-queue", "-1"], 2, "--max-queue"),
        (["--api-key", ""], 1, "holds no key"),
        (["--top-p", "7"], 1, "top_p"),
        (["--spec-mode", "tree"], 1, "there is no drafter"),
    ],
)
def test_bad_flags_stop_it_at_once(files, capsys, flags, status, words):
    model = ["-m", str(files["plain"]), "--spec-type", "none", "-dev", "cpu"]
    assert main(["serve", "--port", "0", *model, *flags]) == status
    assert words in capsys.readouterr().err


def test_a_busy_port_fails_before_the_models_load(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1]), "-m", "missing.gguf"]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
