"""Many clients on a few slots."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.server.servers import ENDLESS, Steered, process, threaded, wait_until
from tests.support import scripted
from tests.support.hooks import ticking_clock


@pytest.fixture
def endless(files):
    """Its context never fills, so only a hang-up can end an `ENDLESS` reply."""
    with process(
        "-m", files["plain"], "-md", files["draft"], "-np", 4, "-c", 512, "--context-shift"
    ) as client:
        yield client


def test_32_clients_get_the_text_that_they_get_alone(endless, plain):
    def options(i):
        return {"seed": i, "max_tokens": 16 + i, "temperature": i % 3 * 0.6, "presence_penalty": i % 2}

    def stay(i):
        mode = ("auto", "chain", "tree", "off")[i % 4]
        fields = {"prompt": prompts[i], "speculation": mode, "tree_budget": 7} | options(i)
        start.wait()
        if i % 3:
            return "".join(event["content"] for event in server.events("/completion", **fields))
        return server.post("/completion", **fields)["content"]

    def leave(i):
        start.wait()
        with server.stream("/completion", **ENDLESS) as events:
            for _ in range(1 + i):
                next(events)

    def fail(_):
        start.wait()
        return server.call("/completion", ENDLESS | {"grammar": 'root ::= "abcde"'})[0]

    prompts = [f"Story {i % 5}. " * (1 + i % 7 * 6) + str(i) for i in range(32)]
    server, start = endless, threading.Barrier(44)
    with ThreadPoolExecutor(44) as pool:
        texts, left, failed = pool.map(stay, range(32)), pool.map(leave, range(8)), pool.map(fail, range(4))
        assert list(texts) == [plain.generate(prompt, **options(i)).text for i, prompt in enumerate(prompts)]
        assert (len(list(left)), list(failed)) == (8, [400] * 4)
    wait_until(lambda: server.load() == (0, 0))
    assert server.ended("cancelled") == 8


def test_a_repeated_prompt_is_read_once_and_drafts_the_same(server):
    prompt = [7 * i % 251 for i in range(2000)]
    ask = {"prompt": prompt, "n_predict": 12, "temperature": 0, "speculation": "chain"}
    ask["lookup_max"] = 0  # the lookup would remember the first answer
    cold, warm = server.post("/completion", **ask), server.post("/completion", **ask)
    assert (cold["timings"]["cache_n"], warm["timings"]["cache_n"], warm["timings"]["prompt_n"]) == (
        0,
        1999,
        1,
    )
    assert warm["content"] == cold["content"]
    for name in ("rounds_n", "draft_n", "draft_n_accepted"):
        assert warm["timings"][name] == cold["timings"][name]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_for_no_tokens_fills_the_cache(files, stream):
    with threaded(Steered(files["plain"], n_ctx=256)) as client:
        ask = {"prompt": "Q" * 100, "n_predict": 0}
        reply = client.events("/completion", **ask)[-1] if stream else client.post("/completion", **ask)
        assert (reply["content"], reply["tokens_predicted"], reply["timings"]["prompt_n"]) == ("", 0, 100)
        assert client.metrics()["prompt_tokens_total"] == 100
        assert client.post("/completion", prompt="Q" * 100, n_predict=1)["tokens_cached"] == 99


def test_a_hang_up_ends_a_long_prompt_at_its_next_chunk(files):
    def step():
        if allowed.acquire(timeout=0.005):
            stepped.append(real_step())

    allowed, stepped = threading.Semaphore(1), []
    with threaded(Steered(files["plain"], n_ctx=1024, n_batch=64, n_ubatch=64)) as client:
        real_step, client.generator.step = client.generator.step, step
        with client.stream("/completion", prompt=[65] * 1000):
            wait_until(lambda: stepped)
        wait_until(lambda: client.ended("cancelled") == 1)
        assert stepped == [True]
        client.generator.step = real_step
        assert client.post("/completion", prompt=[65] * 1000, n_predict=1)["tokens_cached"] <= 64


def test_each_request_finds_the_slot_with_its_prefix(files):
    def cached(letter, **fields):
        return client.post("/completion", prompt=letter * 50, n_predict=1, **fields)["tokens_cached"]

    with threaded(Steered(files["plain"], n_parallel=3, n_ctx=256)) as client:
        assert [cached(letter) for letter in "ABCCABB"] == [0, 0, 0, 49, 49, 49, 49]
        assert cached("A", cache_prompt=False) == 0


def test_a_long_prompt_does_not_stall_the_others(files):
    generator = Steered(files["plain"], n_parallel=2, n_ctx=1024, n_batch=64, n_ubatch=64)
    with ticking_clock(), threaded(generator) as client:
        client.generator.gate.clear()
        with client.stream("/completion", prompt=[[65] * 1000, [66]], n_predict=8, ignore_eos=True) as events:
            client.generator.gate.set()
            order = [event["index"] for event in events]
    assert order == [1] * 9 + [0] * 9


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_hanging_up_frees_it(files, stream):
    with threaded(Steered(files["plain"], n_ctx=256), max_queue=2) as client:
        client.generator.gate.clear()
        with closing(client.send("/completion", ENDLESS | {"n": 3, "stream": stream})):
            wait_until(lambda: client.load() == (1, 2))
            with closing(client.send("/completion", ENDLESS)) as connection:
                response = connection.getresponse()
                assert (response.status, response.getheader("retry-after")) == (429, "1")
            assert client.call("/health")[0] == 200
        wait_until(lambda: client.load() == (0, 0))
        assert client.ended("cancelled") == 3
        client.generator.gate.set()
        assert len(client.post("/completion", **ENDLESS, n=3, n_predict=2)) == 3


def test_requests_that_name_a_slot_take_turns(files):
    ask = {"prompt": "Q" * 50, "n_predict": 1, "ignore_eos": True}
    with threaded(Steered(files["plain"], n_parallel=3, n_ctx=256)) as client, ThreadPoolExecutor() as pool:
        client.generator.gate.clear()
        first = pool.submit(client.post, "/completion", **ask, id_slot=1)
        wait_until(lambda: client.load() == (1, 0))
        with closing(client.send("/completion", ask | {"id_slot": 1})):
            wait_until(lambda: client.load() == (1, 1))
        wait_until(lambda: client.load() == (1, 0))
        second = pool.submit(client.post, "/completion", **ask, id_slot=4)
        other = pool.submit(client.post, "/completion", **ask | {"prompt": "Z"}, id_slot=2)
        wait_until(lambda: client.load() == (2, 1))
        client.generator.gate.set()
        replies = [future.result() for future in (first, second, other)]
    assert [(reply["id_slot"], reply["tokens_cached"]) for reply in replies] == [(1, 0), (1, 49), (2, 0)]


def test_a_fault_fails_one_request_alone(files, plain, caplog):
    expected = plain.generate("Good", max_tokens=40, temperature=0)
    right = scripted.Chain(plain.encode("Good") + expected.tokens)

    def draft(tokens, budget):
        if tokens[0] == ord("B") and len(tokens) > 4:
            raise OSError("the drafter broke")
        return right(tokens, min(budget, 3))

    ask = {"n_predict": 40, "temperature": 0, "speculation": "chain"}
    with (
        threaded(Steered(files["plain"], draft, n_parallel=2, n_ctx=256)) as client,
        ThreadPoolExecutor() as pool,
    ):
        client.generator.gate.clear()
        good, bad = (pool.submit(client.call, "/completion", ask | {"prompt": p}) for p in ("Good", "Bad"))
        wait_until(lambda: client.load() == (2, 0))
        client.generator.gate.set()
        (status, failure), (_, reply) = bad.result(), good.result()
        assert (status, failure["error"]["type"]) == (500, "server_error")
        assert reply["content"] == expected.text
        assert reply["timings"]["draft_n_accepted"] == reply["timings"]["draft_n"] > 20
        assert (client.ended("failed"), client.ended("finished")) == (1, 1)
    assert "the drafter broke" in caplog.text
