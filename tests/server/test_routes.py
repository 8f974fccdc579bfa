"""llama-server's other routes and fields, and the requests of real clients."""

import json
import math
import time
from contextlib import closing

import gguf
import pytest

from tests.server import models
from tests.server.conftest import N_CTX
from tests.server.servers import Steered, process, threaded
from tests.support import drafters, targets

HELLO = [{"role": "user", "content": "Hello"}]
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
GAP = {"input_prefix": "def f():\n", "input_suffix": "\nf()"}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    file = models.target(
        tmp_path_factory.mktemp("coder") / "coder.gguf", tags=FIM, kind=gguf.TokenType.CONTROL
    )
    with threaded(Steered(file, n_ctx=1024)) as client:
        yield client


def test_what_real_clients_send(coder, shared):
    clients = json.loads((shared / "users" / "requests.json").read_text())
    for call in (call for client in clients for call in client["calls"]):
        status, answer = coder.call(call["path"], call["body"], method=call["method"])
        assert status == 200, (call["path"], answer)
        if (call["body"] or {}).get("stream"):
            data = [line.removeprefix("data: ") for line in answer.splitlines() if line.startswith("data: ")]
            events = [json.loads(line) for line in data if line != "[DONE]"]
            endings = ("message_stop", "response.completed", "response.incomplete")
            assert data[-1] == "[DONE]" or events[-1].get("stop") or events[-1]["type"] in endings


def test_infill_lays_the_files_out(coder):
    extra = [{"filename": "a.py", "text": "A<|fim_middle|>"}]
    reply = coder.post("/infill", **GAP, prompt="  re", input_extra=extra, n_predict=1)
    assert reply["prompt"] == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA<|fim_middle|><|file_sep|>filename\n"
        "<|fim_prefix|>def f():\n  re<|fim_suffix|>\nf()<|fim_middle|>"
    )
    assert coder.generator.prompts[-1].count(coder.generator.tokenize(FIM[2])[0]) == 1


def test_infill_keeps_what_is_near_the_gap(coder):
    far = {
        "input_prefix": "Q" * 9000 + "A",
        "input_suffix": "B" + "Z" * 9000,
        "input_extra": [{"text": "X" * 9000}],
    }
    reply = coder.post("/infill", **far, n_predict=100, ignore_eos=True)
    assert "QA<|fim_suffix|>BZ" in reply["prompt"] and "X<|file_sep|>" in reply["prompt"]
    assert reply["tokens_predicted"] == 100


def test_infill_needs_its_tokens(server):
    status, answer = server.call("/infill", GAP)
    assert status == 501 and "no prefix token" in answer["error"]["message"]


def test_the_text_ends_before_a_line_that_is_indented_less(server):
    reply = server.post("/completion", prompt="a", grammar=r'root ::= "x\n  y\n\t\t z\n q\n  r"', n_indent=2)
    assert (reply["content"], reply["stop_type"], reply["has_new_line"]) == (
        "x\n  y\n\t\t z\n ",
        "limit",
        True,
    )


def test_a_time_limit_ends_the_text_with_its_line(files):
    def draft(tokens, budget):
        time.sleep(0.002)  # So the first round outlasts 1 ms on any machine.
        return [ord("X")]

    line = {"prompt": "a", "grammar": r'root ::= "QQQQ\nZ"', "speculation": "chain"}
    with threaded(Steered(files["plain"], draft, n_ctx=256)) as client:
        assert client.post("/completion", **line, t_max_predict_ms=1)["content"] == "QQQQ\n"
        assert client.post("/completion", **line, t_max_predict_ms=10**9)["content"] == "QQQQ\nZ"


@pytest.mark.parametrize(
    ("samplers", "options"),
    [
        (["dry", "top-k", "tfs_z", "temperature", "adaptive_p"], {"temperature": 3, "top_p": 1, "min_p": 0}),
        ("pt", {"temperature": 3, "top_k": 0, "min_p": 0}),
        ([], {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}),
    ],
)
def test_samplers_that_are_not_listed_are_off(server, plain, samplers, options):
    reply = server.post("/completion", prompt="a", n_predict=20, seed=1, temperature=3, samplers=samplers)
    assert reply["content"] == plain.generate("a", max_tokens=20, seed=1, **options).text
    assert reply["content"] != plain.generate("a", max_tokens=20, seed=1, temperature=3).text


def test_a_prefix_for_all_routes(files):
    with threaded(Steered(files["plain"], n_ctx=256), api_prefix="/llama", api_keys=["k"]) as client:
        statuses = [client.call(path)[0] for path in ("/llama/health", "/llama/props", "/health", "/llamas")]
        assert statuses == [200, 401, 404, 404]
        assert f"{client.url}/llama/v1" in client.call("/llama", headers={"X-Api-Key": "k"})[1]


def test_an_agents_chat_on_a_hybrid_target_reads_little(tmp_path):
    """Another chat takes the one slot after each turn."""
    file = targets.tiny(targets.HYBRID).save(tmp_path / "hybrid.gguf")
    draft = drafters.dflash2(window=64).save(tmp_path / "draft")
    with process("-m", file, "-md", draft, "-np", 1) as client:
        chats = [[{"role": "system", "content": "Be brief. " * 20}] for _ in range(2)]
        lengths = [0, 0]
        for turn in range(40):
            chat = chats[turn % 2]
            chat.append({"role": "user" if len(chat) % 6 == 1 else "tool", "content": f"Step {turn}."})
            reply = client.post("/v1/chat/completions", messages=chat, max_tokens=8, seed=turn)
            chat.append(reply["choices"][0]["message"])
            assert reply["timings"]["cache_n"] >= lengths[turn % 2] - 8
            lengths[turn % 2] = reply["usage"]["prompt_tokens"]


def test_response_fields(server):
    wanted = ["content", "generation_settings/seed", "missing", "content/a"]
    reply = server.post("/completion", prompt="a", n_predict=0, seed=4, response_fields=wanted)
    assert reply == {"content": "", "generation_settings/seed": 4}


def test_probabilities_after_sampling_are_those_of_the_tokens_that_are_left(server):
    ask = {"prompt": "a", "n_predict": 6, "n_probs": 5, "seed": 1, "ignore_eos": True, "min_p": 0, "top_p": 1}
    ask |= {"top_k": 3, "temperature": 2}
    before = server.post("/completion", **ask)["completion_probabilities"]
    after = server.post("/completion", **ask, post_sampling_probs=True)["completion_probabilities"]
    assert len(after) == 6
    for raw, final in zip(before, after, strict=True):
        best = [entry for entry in raw["top_logprobs"] if entry["token"]][:3]  # An end token has no text.
        weights = {entry["id"]: math.exp(entry["logprob"] / 2) for entry in best}
        expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
        assert {entry["id"]: entry["prob"] for entry in final["top_probs"]} == pytest.approx(expected, 1e-4)
        assert final["prob"] == pytest.approx(expected[raw["id"]], 1e-4)
    greedy = server.post("/completion", **ask | {"temperature": 0}, post_sampling_probs=True)
    assert [[top["prob"] for top in entry["top_probs"]] for entry in greedy["completion_probabilities"]] == [
        [1]
    ] * 6


@pytest.mark.parametrize("trigger", [{"type": 1, "value": "QQ"}, {"type": 2, "value": r"\s*QQ"}])
def test_a_lazy_grammar_begins_with_its_trigger(server, trigger):
    ask = {"prompt": "a", "n_predict": 9, "grammar": 'root ::= "QQ!"', "grammar_lazy": True, "temperature": 0}
    ask |= {"grammar_triggers": [trigger]}
    letters = {letter: 100 for letter in "abcd"}  # A grammar would forbid a random model's broken UTF-8.
    free = server.post("/completion", prompt="a", n_predict=9, temperature=0, logit_bias=letters)["content"]
    assert server.post("/completion", **ask, logit_bias=letters)["content"] == free
    assert server.post("/completion", **ask, logit_bias={"Q": 100, "!": 50})["content"] == "QQ!"


def test_a_preserved_token_is_text(coder):
    ask = {"prompt": "a", "n_predict": 2, "logit_bias": [[coder.generator.tokenize(FIM[0])[0], 100]]}
    assert coder.post("/completion", **ask)["content"] == ""
    assert coder.post("/completion", **ask, preserved_tokens=FIM[:1])["content"] == FIM[0] * 2
    held = coder.post("/completion", **ask, preserved_tokens=FIM[:1], grammar=f'root ::= "{FIM[0]}."')
    assert held["content"] == f"{FIM[0]}."


def test_a_reasoning_budget_between_a_clients_own_tags(server):
    ask = {"prompt": "a", "n_predict": 8, "logit_bias": {"Q": 100}, "reasoning_budget_message": "."}
    tags = {"reasoning_budget_start_tag": "QQ", "reasoning_budget_end_tag": "Z"}
    assert server.post("/completion", **ask, **tags, reasoning_budget_tokens=3)["content"] == "QQQQQ.ZQ"


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_budget_tokens": 3},
        {"grammar_triggers": []},
        {"grammar_triggers": [{"type": 2, "value": "a+"}]},
        {"grammar_triggers": [{"type": 1, "value": "a" * 50}] * 3},
    ],
)
def test_markup_that_cannot_be_followed_is_named(server, fields):
    status, answer = server.call(
        "/completion", {"prompt": "a", "grammar": 'root ::= "a"', "grammar_lazy": True, **fields}
    )
    assert (status, answer["error"]["param"]) == (400, *fields)


def test_timings_with_each_event(server):
    ask = {
        "prompt": "a",
        "n_predict": 3,
        "logit_bias": {"Q": 100},
        "speculation": "off",
        "timings_per_token": True,
    }
    for path, counts in ("/completion", [1, 2, 3, 3]), ("/v1/completions", [1, 2, 3]):
        assert [event["timings"]["predicted_n"] for event in server.events(path, **ask)] == counts


def test_unknown_fields_are_ignored_with_one_line_in_the_log(server):
    for _ in range(2):
        reply = server.post("/v1/chat/completions", messages=HELLO, max_tokens=1.0, **{"foo": 1, "b\nr": 2})
        assert reply["usage"]["completion_tokens"] == 1
    assert [line for line in server.log().splitlines() if "foo" in line] == [
        r"warning: ignoring the field 'b\nr', 'foo'"
    ]


def test_apply_template_and_counts(server, plain):
    assert server.post("/apply-template", messages=HELLO) == {"prompt": plain.detokenize(plain.encode(HELLO))}
    assert server.post("/v1/chat/completions/input_tokens", messages=HELLO)["input_tokens"] == len(
        plain.encode(HELLO)
    )


def test_props(server, files):
    props = server.call("/props?model=any")[1]
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["temperature"], settings["params"]["seed"]) == (
        N_CTX,
        0.8,
        -1,
    )
    assert (props["total_slots"], props["model_path"], props["eos_token"]) == (
        4,
        str(files["plain"]),
        "<|im_end|>",
    )
    assert (props["chat_template"], props["chat_template_caps"]["supports_tools"]) == (
        models.TEMPLATES["plain"],
        False,
    )


def test_slots_and_pings_of_a_reply_that_waits(files):
    with threaded(Steered(files["plain"], n_ctx=256), sse_ping_interval=1) as client:
        assert client.call("/slots?fail_on_no_slot=1") == (
            200,
            [{"id": 0, "n_ctx": 256, "speculative": False, "is_processing": False}],
        )
        client.generator.gate.clear()
        with closing(
            client.send("/completion", {"prompt": "a", "n_predict": 1, "stream": True})
        ) as connection:
            response = connection.getresponse()
            assert response.readline() == b":\n"
            assert client.call("/slots")[1][0]["is_processing"]
            assert client.call("/slots?fail_on_no_slot=1")[0] == 503
            client.generator.gate.set()
            assert b'"stop":true' in response.read()


def test_slots_show_a_requests_numbers_and_none_of_its_text(server):
    texts = {"stop": ["secret"], "grammar": "root ::= .* # secret", "dry_sequence_breakers": ["secret"]}
    server.post("/completion", prompt="secret", n_predict=2, top_k=7, **texts)
    slots = server.call("/slots")[1]
    assert (slots[0]["params"]["top_k"], slots[0]["params"]["generation_prompt"]) == (7, "")
    assert "secret" not in str(slots)


def test_the_page(server):
    server.post("/completion", prompt="a", n_predict=8, ignore_eos=True)
    status, page = server.call("/", headers={"Host": "localhost:<b>"})
    assert status == 200 and "plain.gguf" in page and "tokens a second" in page and "<b>" not in page
    assert f"{server.url}/v1" in server.call("/")[1]
    assert server.call("/", method="HEAD") == (200, "")


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flagged")
    (folder / "site").mkdir()
    (folder / "site" / "index.html").write_text("Ours")
    (folder / "template").write_text(models.TEMPLATES["tagged"].replace("\n", "\r\n"), "utf-8-sig")
    keys = {"general.sampling.temp": 0.25, "general.sampling.top_k": 7}
    flags = ["--path", folder / "site", "--api-key", "k", "--max-body", 999, "--no-slots", "--top-k", 9]
    chats = ["--chat-template-file", folder / "template", "--reasoning-effort", "low"]
    with process(
        "-m", models.target(folder / "target.gguf", **keys), *flags, *chats, "--reasoning-budget", 0
    ) as client:
        yield client


KEY = {"X-Api-Key": "k"}


@pytest.mark.parametrize(
    "path",
    [
        "/",
        "/index.html",
        "/props",
        "/slots",
        "/api/hello",
        "/infill",
        "/apply-template",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/v1/responses",
    ],
)
def test_keys_origins_and_limits_guard_each_route(flagged, path):
    assert flagged.call(path, {})[0] == flagged.call(path)[0] == 401
    assert flagged.call(path, {}, KEY | {"Origin": "https://page.example"})[0] == 403
    assert flagged.call(path, b" " * 1000, KEY)[0] == 413


def test_a_folder_is_served_and_its_pages_may_call(flagged):
    assert flagged.call("/", headers=KEY) == (200, "Ours")
    assert flagged.call("/../template", headers=KEY)[0] == 404
    assert flagged.call("/tokenize", {"content": "a"}, KEY | {"Origin": flagged.url})[0] == 200


def test_flags_and_the_file_set_the_defaults(flagged):
    params = flagged.call("/props", headers=KEY)[1]["default_generation_settings"]["params"]
    assert (params["temperature"], params["top_k"]) == (0.25, 9)
    assert flagged.call("/slots", headers=KEY)[0] == 501
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "1, 2,"}]}
    prompt = flagged.call("/apply-template", begun, KEY)[1]["prompt"]
    assert prompt.startswith("Effort: low.") and prompt.endswith("1, 2,")
    reply = flagged.call("/chat/completions", {"messages": HELLO, "max_tokens": 2, "logprobs": True}, KEY)[1]
    assert [entry["token"] for entry in reply["choices"][0]["logprobs"]["content"]] == ["\n", "</think>"]
