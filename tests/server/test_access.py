"""Who may call the server, and what one client can learn of another."""

import http.client
import socket
from contextlib import closing

import pytest

from pydflash.cli import main
from tests.server.servers import PATIENCE, Steered, process, threaded, wait_until

SITE = "site.example:81"
FROM_SITE = {"Host": SITE, "Origin": f"http://{SITE}"}
A, B = {"X-Api-Key": "a"}, {"X-Api-Key": "b"}


@pytest.mark.parametrize("path", ["/", "/health", "/props", "/slots", "/metrics", "/v1/models"])
def test_a_foreign_host_is_refused(server, path):
    status, answer = server.call(path, headers={"Host": SITE})
    assert (status, answer["error"]["type"]) == (403, "permission_error")


@pytest.mark.parametrize(
    ("address", "settings", "headers", "passes"),
    [
        *(
            ("127.0.0.1", {}, {"Host": host}, True)
            for host in ("LocalHost:1", "127.0.0.2", "[::1]:1", "0.0.0.0:1", "host.docker.internal:1")
        ),
        ("127.0.0.1", {}, {"Host": "localhost.site.example"}, False),
        ("127.0.0.1", {}, {"Host": "127.0.0.1.site.example"}, False),
        ("::ffff:127.0.0.1", {}, {"Host": SITE}, False),
        ("127.0.0.1", {"hosts": ["site.example"]}, FROM_SITE, True),
        ("127.0.0.1", {"api_keys": ["a"]}, FROM_SITE, True),
        ("127.0.0.1", {"cors_origins": ["*"]}, FROM_SITE, True),
        ("127.0.0.1", {"cors_origins": [f"http://{SITE}"]}, FROM_SITE, True),
        ("127.0.0.1", {"cors_origins": ["localhost"]}, FROM_SITE, False),
        ("127.0.0.1", {}, {"Host": "localhost:1", "Origin": "http://localhost:1"}, True),
        ("127.0.0.1", {"cors_origins": ["localhost"]}, {"Host": "[::1]:1", "Origin": "http://[::1]:1"}, True),
        (
            "::1",
            {"cors_origins": ["localhost"]},
            {"Host": "localhost:1", "Origin": "http://localhost:2"},
            False,
        ),
        ("127.0.0.1", {}, {"Origin": "null"}, False),
        ("127.0.0.1", {}, {"Host": "localhost", "Sec-Fetch-Site": "cross-site"}, False),
        ("127.0.0.1", {}, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, True),
        ("192.0.2.1", {}, {"Host": SITE}, True),
        ("192.0.2.1", {}, FROM_SITE, False),
        ("192.0.2.1", {"cors_origins": ["localhost"]}, FROM_SITE, True),
        ("192.0.2.1", {}, {"Host": "192.0.2.1", "Origin": "http://192.0.2.1"}, True),
    ],
)
def test_hosts_and_origins(address, settings, headers, passes):
    """`address` is where the request is said to have arrived. Nothing is sent."""
    from fastapi import Request

    from pydflash.server.errors import ApiError
    from pydflash.server.origins import check_origin
    from pydflash.server.settings import Settings

    raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    request = Request({"type": "http", "method": "GET", "headers": raw, "server": (address, 1)})
    try:
        check_origin(request, Settings("tiny", **settings))
        status = 200
    except ApiError as error:
        status = error.status
    assert status == (200 if passes else 403)


@pytest.fixture
def keyed(files):
    with threaded(Steered(files["plain"], n_ctx=256), api_keys=["a", "b"]) as client:
        yield client


def reads_the_cache(client, first, second):
    """Each of the two is a request's headers and salt."""
    for headers, salt in first, second:
        body = {"prompt": "My secret is 1234", "n_predict": 1, "cache_salt": salt}
        status, reply = client.call("/completion", body, headers)
        assert status == 200
    return reply["timings"]["cache_n"] > 0


def test_only_the_same_key_and_salt_share_a_cache(keyed):
    assert reads_the_cache(keyed, (A, "1"), (A, "1"))
    assert not reads_the_cache(keyed, (A, "2"), (A, "3"))
    assert not reads_the_cache(keyed, (A, "4"), (B, "4"))
    assert not reads_the_cache(keyed, (A, None), (B, "0"))


def test_a_salt_counts_on_every_route_without_keys(files):
    chat = {"messages": [{"role": "user", "content": "a"}], "input": "a", "max_tokens": 1}
    with threaded(Steered(files["plain"], n_ctx=256)) as client:
        assert not reads_the_cache(client, ({}, "1"), ({}, "2"))
        for path in "/v1/chat/completions", "/v1/messages", "/v1/responses":
            cached = [client.post(path, **chat, cache_salt=path)["timings"]["cache_n"] for _ in range(2)]
            assert cached[0] == 0 < cached[1]


def test_slots_show_a_task_only_to_its_key(keyed):
    def slot(key):
        return keyed.call("/slots", headers=key)[1][0]

    bare = {"id": 0, "n_ctx": 256, "speculative": False}
    keyed.generator.gate.clear()
    with closing(keyed.send("/completion", {"prompt": "abc", "n_predict": 3, "seed": 42}, A)) as connection:
        wait_until(lambda: slot(A)["is_processing"])
        assert (slot(A)["params"]["seed"], slot(B)) == (42, bare | {"is_processing": True})
        keyed.generator.gate.set()
        assert connection.getresponse().status == 200
    assert slot(B) == bare | {"is_processing": False}
    idle = slot(A)
    assert (idle["params"]["seed"], idle["n_prompt_tokens"], idle["n_prompt_tokens_processed"]) == (42, 0, 0)
    assert idle["next_token"] == [
        {"has_next_token": False, "has_new_line": False, "n_remain": -1, "n_decoded": 0}
    ]


def test_several_addresses_a_socket_and_aliases(files, tmp_path_factory):
    def status(link):
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = link
            connection.request("GET", "/v1/models/b")
            return connection.getresponse().status

    path = tmp_path_factory.mktemp("s") / "s.sock"
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(str(path))
    with process(
        "-m", files["plain"], "--host", f"127.0.0.1, 127.0.0.2,{path}", "-a", "a, b", "-a", "c"
    ) as client:
        local = socket.socket(socket.AF_UNIX)
        local.connect(str(path))
        assert (status(local), status(socket.create_connection(("127.0.0.2", client.port)))) == (200, 200)
        [model] = client.call("/v1/models")[1]["data"]
        assert (model["id"], model["aliases"]) == ("a", ["a", "b", "c"])
        assert client.post("/completion", prompt="a", n_predict=1)["model"] == "a"
        client.process.terminate()
        assert client.process.wait(PATIENCE) == 0
    assert not path.exists()


def test_a_live_socket_and_other_files_are_not_replaced(tmp_path_factory, capsys):
    folder = tmp_path_factory.mktemp("s")
    (folder / "file.sock").write_text("kept")
    with socket.create_server(str(folder / "live.sock"), family=socket.AF_UNIX):
        for name in "live.sock", "file.sock":
            assert main(["serve", "--host", str(folder / name), "-m", "missing.gguf"]) == 1
            assert f"cannot listen on {folder / name}" in capsys.readouterr().err
    assert (folder / "live.sock").is_socket() and (folder / "file.sock").read_text() == "kept"
