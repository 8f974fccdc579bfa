"""Fields of llama-server, vLLM and OpenAI that have no option here: translated, ignored or refused."""

import contextlib
from typing import Any

from pydflash.generation.chat.gbnf import literal
from pydflash.server import wire
from pydflash.server.errors import ApiError, refuse

HARMLESS = frozenset(
    """
    model user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention
    prompt_cache_options prediction verbosity include client_metadata context_management cache_control
    slot_id n_cache_reuse keep_alive verbose t_max_prompt_ms backend_sampling
    reasoning_control speculative.n_min priority request_id guided_decoding_backend
    spaces_between_special_tokens include_reasoning truncation_side
    """.split()  # noqa: SIM905
)
"""These leave the answer alone."""

OFF_AT: dict[str, tuple[object, ...]] = {
    name: values
    for values, names in [
        ((1,), "tfs_z best_of length_penalty"),
        ((0,), "top_a min_tokens chat_format"),
        ((-1,), "reasoning_budget_tokens"),
        ((True,), "add_generation_prompt parse_tool_calls add_special_tokens"),
        ((False,), "grammar_lazy continue_final_message echo use_beam_search include_stop_str_in_output"),
        ((False,), "return_token_ids return_tokens_as_token_ids"),
        (("",), "suffix generation_prompt chat_parser chat_template"),
        (("",), "reasoning_budget_start_tag reasoning_budget_end_tag"),
        (([],), "functions response_fields image_data grammar_triggers preserved_tokens documents"),
        (([],), "reasoning_budget_end_tags allowed_token_ids bad_words logits_processors logprob_token_ids"),
        (({},), "vllm_xargs kv_transfer_params repetition_detection"),
        ((["text"],), "modalities"),
        (("none",), "function_call"),
        ((), "audio prompt_embeds prompt_logprobs truncate_prompt_tokens structural_tag"),
    ]
    for name in names.split()
}
"""These would change the answer. Each passes only with a value that turns it off."""


def unsupported(name: str) -> ApiError:
    return refuse(name, "it is not supported; leave it out", "unsupported_parameter")


def translate_constraints(data: dict[str, Any]) -> None:
    """Replaces vLLM's `structured_outputs`, and its older `guided_*` fields, by ours."""
    structured = data.pop("structured_outputs", {})
    if not isinstance(structured, dict):
        raise refuse("structured_outputs", "expected an object")
    given = [(f"structured_outputs.{kind}", kind, value) for kind, value in structured.items()]
    for kind in "json", "choice", "grammar", "regex", "whitespace_pattern":
        given.append((f"guided_{kind}", kind, data.pop(f"guided_{kind}", None)))
    for name, kind, value in given:
        if value not in (None, False, ""):
            ours, constraint = _constraint(name, kind, value)
            if data.get(ours):
                raise refuse(name, "give only one constraint")
            data[ours] = constraint


def _constraint(name: str, kind: str, value: Any) -> tuple[str, object]:
    if kind == "json" and isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = wire.load(value)
    match kind, value:
        case "json", dict():
            return "json_schema", value
        case "json_object", True:
            return "json_schema", {"type": "object"}
        case "grammar", str():
            return "grammar", value
        case "choice", [_, *_] as choices if all(isinstance(choice, str) for choice in choices):
            return "grammar", "root ::= " + " | ".join(map(literal, choices))
    expected = {"json": "a JSON schema", "grammar": "a GBNF grammar", "choice": "a list of strings"}
    raise refuse(name, f"expected {expected[kind]}") if kind in expected else unsupported(name)
