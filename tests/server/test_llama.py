"""llama-server's routes."""

import math
import re

import pytest

from tests.server.conftest import N_CTX
from tests.server.servers import Steered, threaded
from tests.support import scripted
from tests.support.llama_source import LLAMA_SOURCE
from tests.support.tokenizer import BOS, EOS

ASK = {"prompt": "Once upon", "n_predict": 16, "seed": 3}


@pytest.fixture(scope="module")
def expected(plain):
    return plain.generate("Once upon", max_tokens=16, seed=3, logprobs=3)


def test_completion(server, plain, expected):
    reply = server.post("/completion", **ASK, return_tokens=True, n_probs=3)
    assert (reply["content"], reply["tokens"], reply["prompt"]) == (
        expected.text,
        expected.tokens,
        "Once upon",
    )
    assert (reply["stop"], reply["stop_type"], reply["truncated"]) == (True, "limit", False)
    assert (reply["tokens_evaluated"], reply["tokens_predicted"]) == (len(plain.tokenize("Once upon")), 16)
    for entry, (token, logprob, top) in zip(
        reply["completion_probabilities"], expected.logprobs, strict=True
    ):
        assert (entry["id"], entry["logprob"]) == (token, pytest.approx(logprob, abs=1e-3))
        assert [other["id"] for other in entry["top_logprobs"]] == [other for other, _ in top]

    brief = server.post("/completion", **ASK, n_probs=0)
    assert brief["tokens"] == []
    assert "completion_probabilities" not in brief


def test_streamed_completion(server, expected):
    *parts, last = server.events("/completion", **ASK)
    assert "".join(part["content"] for part in parts) == expected.text
    assert [token for part in parts for token in part["tokens"]] == expected.tokens
    assert not any(part["stop"] for part in parts)
    assert (last["stop"], last["content"], last["timings"]["predicted_n"]) == (True, "", 16)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"logit_bias": [[EOS, 100]]}, ("eos", "", False, 1)),
        ({"grammar": 'root ::= "QZXJ"', "stop": ["ZX"]}, ("word", "ZX", False, 3)),
        ({"n_predict": 0}, ("limit", "", False, 0)),
        ({"prompt": [65] * (N_CTX - 2), "n_predict": -1, "speculation": "off"}, ("limit", "", True, 2)),
    ],
)
def test_why_it_stopped(server, fields, ending):
    reply = server.post("/completion", **ASK | fields)
    assert (
        reply["stop_type"],
        reply["stopping_word"],
        reply["truncated"],
        reply["tokens_predicted"],
    ) == ending


def test_prompt_shapes(server):
    assert server.post("/completion", prompt=[BOS, "ab", 67], n_predict=1)["prompt"] == "<|im_start|>abC"
    replies = server.post("/completion", prompt=["ab", [67, "d"]], n_predict=1, n_cmpl=2)
    assert [(reply["index"], reply["prompt"]) for reply in replies] == list(
        enumerate(["ab", "ab", "Cd", "Cd"])
    )


def test_logit_bias_by_text_and_by_ban(server, expected):
    assert server.post("/completion", **ASK, logit_bias=[["Q", 100]])["content"] == "Q" * 16
    banned = [[token, False] for token in expected.tokens]
    tokens = server.post("/completion", **ASK, logit_bias=banned, return_tokens=True)["tokens"]
    assert not set(tokens) & set(expected.tokens)


def test_a_random_seed_is_reported(server):
    first, second = (server.post("/completion", **ASK | {"seed": 2**32 - 1}) for _ in range(2))
    assert first["generation_settings"]["seed"] != second["generation_settings"]["seed"]
    again = server.post("/completion", **ASK | {"seed": first["generation_settings"]["seed"]})
    assert again["content"] == first["content"]


@pytest.mark.parametrize(
    ("fields", "widest"),
    [
        ({"speculation": "off"}, 0),
        ({"speculation": "chain", "speculative.n_max": 2}, 2),
        ({"speculation": "tree", "tree_budget": 20}, 20),
    ],
)
def test_a_request_sets_its_own_speculation(server, expected, fields, widest):
    reply = server.post("/completion", **ASK, **fields)
    timings = reply["timings"]
    assert reply["content"] == expected.text
    assert widest * timings["rounds_n"] / 2 <= timings["draft_n"] <= widest * timings["rounds_n"]
    assert timings["predicted_n"] == 1 + timings["rounds_n"] + timings["draft_n_accepted"]
    assert math.isclose(timings["predicted_per_second"], 15e3 / timings["predicted_ms"])


def test_tokenize_and_detokenize(server, plain):
    text = "<|im_start|>the é"
    tokens = server.post("/tokenize", content=text)["tokens"]
    assert tokens == plain.tokenize(text)
    assert server.post("/detokenize", tokens=tokens) == {"content": text}
    assert (server.post("/tokenize"), server.post("/detokenize")) == ({"tokens": []}, {"content": ""})
    assert BOS not in server.post("/tokenize", content=text, parse_special=False)["tokens"]
    pieces = server.post("/tokenize", content=text, with_pieces=True)["tokens"]
    assert [piece["id"] for piece in pieces] == tokens
    assert [piece["piece"] for piece in pieces] == ["<|im_start|>", "the", " ", [0xC3], [0xA9]]


def test_routes_answer_with_and_without_v1(server):
    assert server.post("/completions", **ASK)["content"] == server.post("/completion", **ASK)["content"]
    assert server.call("/models") == server.call("/v1/models")


def test_health(server):
    assert server.call("/health") == server.call("/v1/health") == (200, {"status": "ok"})


def test_metrics_add_up_the_timings(server):
    before = server.metrics()
    replies = [server.post("/completion", **ASK, speculation="chain")["timings"] for _ in range(2)]
    after = server.metrics()
    for metric, timing in {
        "prompt_tokens_total": "prompt_n",
        "prompt_tokens_cached_total": "cache_n",
        "tokens_predicted_total": "predicted_n",
        "spec_decode_num_draft_tokens_total": "draft_n",
        "spec_decode_num_accepted_tokens_total": "draft_n_accepted",
        "rounds_total": "rounds_n",
    }.items():
        assert after[metric] - before[metric] == sum(reply[timing] for reply in replies)
    assert server.ended("finished") == before['requests_total{outcome="finished"}'] + 2
    assert "# TYPE llamacpp:requests_deferred gauge\n" in server.call("/metrics")[1]

    for gauge, name, first_tokens in (
        ("prompt_tokens_seconds", "prompt", 0),
        ("predicted_tokens_seconds", "predicted", 2),
    ):
        tokens, ms = (sum(reply[f"{name}_{unit}"] for reply in replies) for unit in ("n", "ms"))
        assert after[gauge] == pytest.approx(1e3 * (tokens - first_tokens) / ms)
        assert server.metrics()[gauge] == 0


def test_metrics_count_steps_and_drafts(files, plain):
    right = scripted.Chain([65, *plain.generate([65], max_tokens=20, temperature=0, ignore_eos=True).tokens])
    with threaded(
        Steered(files["plain"], lambda tokens, _: right(tokens, 2), n_parallel=2, n_ctx=256)
    ) as client:
        client.post(
            "/completion", prompt=[65], n=2, n_predict=10, temperature=0, ignore_eos=True, speculation="chain"
        )
        metrics = client.metrics()
    at = 'spec_decode_num_accepted_tokens_per_pos_total{{position="{}"}}'.format
    assert [metrics.get(at(position)) for position in range(3)] == [6, 6, None]
    assert (metrics["spec_decode_num_drafts_total"], metrics["n_tokens_max"]) == (6, 11)
    assert (metrics["n_decode_total"], metrics["n_busy_slots_per_decode"]) == (4, 2)


def test_metrics_have_all_of_llama_servers_names(server):
    source = LLAMA_SOURCE / "tools" / "server" / "server-task.cpp"
    if not source.exists():
        pytest.skip("needs llama.cpp's source")
    table = source.read_text().partition("::to_metrics()")[2].partition("std::stringstream")[0]
    names = set(re.findall(r'"([a-z_]+)",', table))
    assert len(names) > 10 and names <= set(re.findall(r"# TYPE llamacpp:(\S+)", server.call("/metrics")[1]))
