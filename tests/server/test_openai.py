"""The official client against a real process."""

import json

import pytest

from tests.server.conftest import N_CTX
from tests.support.tokenizer import EOS

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

HELLO = [{"role": "user", "content": "Hello there"}]
ASK = {"model": "any", "max_tokens": 24, "seed": 7}
SAME = {"max_tokens": 24, "seed": 7}


def test_models(client):
    [model] = client.models.list()
    assert model.id == "plain.gguf"
    assert client.models.retrieve("plain.gguf") == model
    with pytest.raises(openai.NotFoundError, match=r"the model is plain\.gguf"):
        client.models.retrieve("other/model")


def test_chat(client, plain):
    expected = plain.generate(HELLO, **SAME)
    reply = client.chat.completions.create(messages=HELLO, **ASK)
    type(reply).model_validate(reply.to_dict())
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.finish_reason, choice.logprobs, choice.message.tool_calls) == ("length", None, None)
    usage, prompt_tokens = reply.usage, len(plain.encode(HELLO))
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt_tokens, 24)
    assert usage.total_tokens == prompt_tokens + 24
    assert reply.timings["cache_n"] == usage.prompt_tokens_details.cached_tokens
    assert reply.timings["cache_n"] + reply.timings["prompt_n"] == prompt_tokens


def test_streamed_chat(client, plain):
    usage = {"include_usage": True}
    chunks = list(client.chat.completions.create(messages=HELLO, stream=True, stream_options=usage, **ASK))
    for chunk in chunks:
        type(chunk).model_validate(chunk.to_dict())
    first, *middle, last, figures = chunks
    assert len({chunk.id for chunk in chunks}) == 1
    assert first.choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in middle) == plain.generate(HELLO, **SAME).text
    assert len(middle) > 1
    assert {chunk.choices[0].finish_reason for chunk in middle} == {None}
    assert (last.choices[0].finish_reason, last.usage, last.timings["predicted_n"]) == ("length", None, 24)
    assert (figures.choices, figures.usage.completion_tokens) == ([], 24)


def test_a_stream_has_usage_only_if_asked(client):
    chunks = list(client.chat.completions.create(messages=HELLO, stream=True, **ASK))
    assert all(chunk.choices and not chunk.usage for chunk in chunks)


def test_what_real_clients_send(client, plain):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "name": "Ada", "content": [{"type": "text", "text": t} for t in ("Hel", "lo")]},
        {"role": "assistant", "content": "Hi", "refusal": None, "tool_calls": None, "annotations": []},
        {"role": "user", "content": "Again"},
    ]
    reply = client.chat.completions.create(
        model="gpt-4o",
        messages=messages,
        max_completion_tokens=24,
        max_tokens=3,
        seed=7,
        user="ada",
        metadata={"run": "1"},
        store=False,
        n=1,
        stop=[],
        tools=[],
        tool_choice="auto",
        logprobs=False,
        logit_bias={},
        temperature=None,
        frequency_penalty=0,
        modalities=["text"],
        response_format={"type": "text"},
        extra_body={"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "lora": [], "unheard_of": None},
    )
    turns = [("system", "Be brief."), ("user", "Hel\nlo"), ("assistant", "Hi"), ("user", "Again")]
    expected = plain.generate([{"role": role, "content": text} for role, text in turns], **SAME)
    assert reply.choices[0].message.content == expected.text


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"temperature": 0}, None),
        ({"temperature": 1.7, "top_p": 0.6}, None),
        ({"top_k": 2, "min_p": 0.0}, None),
        ({"presence_penalty": 2, "frequency_penalty": 1.5}, None),
        ({"repetition_penalty": 3, "repeat_last_n": 8}, {"repeat_penalty": 3, "repeat_last_n": 8}),
        ({"top_k": -1, "temperature": 5}, {"top_k": 0, "temperature": 5}),
        ({"logit_bias": {"65": 7.5}}, {"logit_bias": {65: 7.5}}),
        ({"grammar": "root ::= [a-f]+"}, None),
    ],
    ids=str,
)
def test_sampling_fields_reach_the_generator(client, plain, fields, options):
    text = client.completions.create(prompt="Once", **ASK, extra_body=fields).choices[0].text
    assert text == plain.generate("Once", **SAME, **options or fields).text
    assert text != plain.generate("Once", **SAME).text


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings(client, plain, stream):
    letters = {"grammar": "root ::= [a-z]{200}"}
    text = plain.generate("Once", **SAME, **letters).text
    stop = text[9:13]
    reply = client.completions.create(
        prompt="Once", stop=["", stop], stream=stream, **ASK, extra_body=letters
    )
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert choices[-1].finish_reason == "stop"


def test_an_end_token_stops_a_chat(client):
    reply = client.chat.completions.create(messages=HELLO, logit_bias={str(EOS): 100}, **ASK)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_prompt_lists_choices_and_echo(client, plain, stream):
    prompts = ["Once", plain.tokenize("é twice")]
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = client.completions.create(prompt=prompts, n=3, echo=True, **options, **ASK)
    chunks, texts = list(reply) if stream else [reply], [""] * 6
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.text
    assert texts == [
        prompt + plain.generate(prompt, max_tokens=24, seed=7 + i).text
        for prompt in ("Once", "é twice")
        for i in range(3)
    ]
    assert chunks[-1].usage.prompt_tokens == len(plain.tokenize("Once") + prompts[1])
    assert chunks[-1].usage.completion_tokens == 6 * 24


def test_unseeded_choices_differ(client):
    reply = client.chat.completions.create(model="any", messages=HELLO, n=3, max_tokens=24, temperature=2)
    assert len({choice.message.content for choice in reply.choices}) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_chat_logprobs(client, plain, stream):
    expected = plain.generate(HELLO, logprobs=5, **SAME)
    tree = {"speculation": "tree", "tree_budget": 8}
    reply = client.chat.completions.create(
        messages=HELLO, logprobs=True, top_logprobs=5, stream=stream, **ASK, extra_body=tree
    )
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == expected.text
    for entry, (_, logprob, top) in zip(entries, expected.logprobs, strict=True):
        assert entry.logprob == pytest.approx(logprob, abs=1e-3)
        assert [bytes(other.bytes) for other in entry.top_logprobs] == [plain.token_bytes(t) for t, _ in top]
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx([p for _, p in top], abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_completion_logprobs(client, plain, stream):
    script = {"grammar": 'root ::= "the é€ is"'}
    expected = plain.generate("Once", logprobs=2, **SAME, **script)
    reply = client.completions.create(prompt="Once", logprobs=2, stream=stream, **ASK, extra_body=script)
    parts = [chunk.choices[0].logprobs.to_dict() for chunk in (reply if stream else [reply])]
    found = {name: [item for part in parts for item in part[name]] for name in parts[0]}
    assert found["token_logprobs"] == pytest.approx([entry.logprob for entry in expected.logprobs], abs=1e-3)
    assert "bytes:\\xe2" in found["tokens"]
    for token, offset, top, entry in zip(
        found["tokens"], found["text_offset"], found["top_logprobs"], expected.logprobs, strict=True
    ):
        assert token.startswith("bytes:") or "Oncethe é€ is".startswith(token, offset)
        assert list(top.values())[:2] == pytest.approx([logprob for _, logprob in entry.top], abs=1e-3)
        assert token in top


class Pet(pydantic.BaseModel):
    tame: bool
    legs: int = pydantic.Field(ge=0, le=8)


class Home(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


def test_json_by_schema(client):
    reply = client.chat.completions.parse(model="any", messages=HELLO, response_format=Home, seed=7)
    assert isinstance(reply.choices[0].message.parsed.pets[0], Pet)


def test_any_json_object(client):
    brief = {str(ord('"')): 12, str(ord("}")): 8}
    reply = client.chat.completions.create(
        model="any", messages=HELLO, response_format={"type": "json_object"}, logit_bias=brief, seed=7
    )
    value = json.loads(reply.choices[0].message.content)
    assert isinstance(value, dict)
    assert value


@pytest.mark.parametrize("stream", [False, True])
def test_errors(client, stream):
    with pytest.raises(openai.BadRequestError, match="temperature") as caught:
        client.chat.completions.create(messages=HELLO, temperature=-1, stream=stream, **ASK)
    assert caught.value.type == "invalid_request_error"
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(prompt=[5] * N_CTX, stream=stream, **ASK)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(prompt="a", suffix="b", stream=stream, **ASK)
    assert (caught.value.param, caught.value.code) == ("suffix", "unsupported_parameter")


def test_a_failure_midway_is_an_error_event(client):
    dead_end = {"grammar": 'root ::= "QZX"', "ignore_eos": True}
    texts = []
    with pytest.raises(openai.APIError, match="no token"):
        for chunk in client.completions.create(prompt="a", stream=True, **ASK, extra_body=dead_end):
            texts.append(chunk.choices[0].text)
    assert "".join(texts) == "QZX"
    with pytest.raises(openai.BadRequestError, match="no token"):
        client.completions.create(prompt="a", **ASK, extra_body=dead_end)


def test_a_route_that_is_lacking(client):
    with pytest.raises(openai.NotFoundError, match="no route POST /v1/embeddings"):
        client.embeddings.create(model="any", input="a")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_the_prompts_logprobs(server, plain, stream, max_tokens):
    prompt = "é<|im_start|>the end"
    ask = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
    events = server.events("/v1/completions", **ask) if stream else [server.post("/v1/completions", **ask)]
    choices = [choice for event in events for choice in event["choices"]]
    tokens, values, tops, offsets = (
        [entry for choice in choices for entry in choice["logprobs"][name]]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    output = plain.generate(prompt, max_tokens=max_tokens, temperature=0, logprobs=2)
    expected = plain.score(prompt, top_logprobs=2).logprobs + output.logprobs
    assert "".join(choice["text"] for choice in choices) == prompt + output.text
    assert values == [None, *(entry.logprob for entry in expected)]
    assert tops[0] is None and [max(top.values()) for top in tops[1:]] == [
        entry.top[0][1] for entry in expected
    ]
    assert all(top[token] == value for top, token, value in list(zip(tops, tokens, values, strict=True))[1:])
    count = len(plain.encode(prompt))
    assert tokens[:3] == [r"bytes:\xc3", r"bytes:\xa9", "<|im_start|>"] and offsets[:3] == [0, 0, 1]
    assert all(map(prompt.startswith, tokens[2:count], offsets[2:count]))
    assert offsets[count : count + 1] == [len(prompt)][:max_tokens]
