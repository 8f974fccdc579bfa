"""The routes and request fields of version 0.1. Add to these lists, and take nothing from them."""

import pytest

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
PROMPT = {"prompt": "a", "max_tokens": 1}
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/chat/completions": CHAT,
    "/v1/completions": PROMPT,
    "/completion": PROMPT,
    "/completions": PROMPT,
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": [97]},
    "/v1/models": None,
    "/models": None,
    "/v1/models/plain.gguf": None,
    "/health": None,
    "/v1/health": None,
    "/metrics": None,
}
SAMPLING = """
    stream stream_options n max_tokens stop temperature top_k top_p min_p repeat_penalty repeat_last_n
    presence_penalty frequency_penalty seed grammar json_schema response_format logit_bias ignore_eos n_probs
    speculation draft_max draft_p_min tree_budget cache_prompt n_predict max_completion_tokens n_cmpl
    repetition_penalty speculative.n_max speculative.p_min
"""
FIELDS = {
    "/v1/chat/completions": f"""
        {SAMPLING} messages logprobs top_logprobs tools tool_choice parallel_tool_calls chat_template_kwargs
        reasoning_effort reasoning_format
    """,
    "/v1/completions": f"{SAMPLING} prompt echo logprobs",
    "/completion": f"{SAMPLING} prompt return_tokens",
    "/tokenize": "content add_special parse_special with_pieces",
    "/detokenize": "tokens",
}


@pytest.mark.parametrize("path", ROUTES)
def test_a_route_answers(server, path):
    status, answer = server.call(path, ROUTES[path])
    assert status == 200, answer


@pytest.mark.parametrize("path", FIELDS)
def test_a_route_reads_its_fields(server, path):
    """A field that is read is refused for its type, where an unknown one is ignored or "unsupported"."""
    for field in FIELDS[path].split():
        status, answer = server.call(path, ROUTES[path] | {field: [[[]]]})
        assert status == 400, field
        assert answer["error"]["code"] != "unsupported_parameter", field
