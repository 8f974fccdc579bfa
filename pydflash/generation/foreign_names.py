"""Names that people bring from the server, transformers and llama-cpp-python. Each works, or gets a hint."""

import difflib
from collections.abc import Iterable, Mapping, Set
from typing import Any, NoReturn, TypeVar

from pydflash.errors import BadTypeError, BadValueError
from pydflash.generation.options import declared_options
from pydflash.generation.schema import schema_of_format

Class = TypeVar("Class", bound=type)

_SYNONYMS = {
    **{synonym: name for name, _, option in declared_options() for synonym in option.field_synonyms},
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    "stop_sequences": "stop",
    "mirostat_mode": "mirostat",
    "guided_json": "json_schema",
    "guided_grammar": "grammar",
}
"""Options with the same meaning as one of ours."""


def _by_name(hints: Mapping[str, str]) -> dict[str, str]:
    return {name: hint for names, hint in hints.items() for name in names.split()}


_NOT_NEEDED = "leave it out"
_ONLY_TEXT = "pydflash only generates text, so use llama.cpp for embeddings"

_REQUEST_HINTS = _by_name(
    {
        "stream streamer stream_options": "stream() and stream_chat() give the text as it comes",
        "n n_cmpl num_return_sequences best_of": "generate_batch([prompt] * n) gives several texts",
        "max_length": "max_tokens counts the new tokens, without the prompt's",
        "eos_token_id": "stop_token_ids takes a list of tokens that end the text",
        "suppress_tokens bad_words bad_words_ids sequence_bias": "logit_bias={token: -math.inf} bans a token",
        "logits_processor prefix_allowed_tokens_fn": "use logit_bias, grammar or json_schema",
        "guided_choice guided_regex structured_outputs": "use grammar or json_schema",
        "stopping_criteria": "use stop or stop_token_ids, or leave the loop over stream()",
        "output_scores output_logits": "logprobs=N gives each token's log-probability and N alternatives",
        "num_beams use_beam_search length_penalty early_stopping": "there is no beam search",
        "no_repeat_ngram_size": "dry_multiplier and repeat_penalty discourage repeats",
        "min_tokens min_new_tokens min_length": "ignore_eos=True goes on until max_tokens",
        "use_cache": "cache_prompt says whether an earlier request's cache is used",
        "assistant_model": "the drafter is the second argument of Generator()",
        "num_assistant_tokens": "draft_max is the most tokens in a draft",
        "prompt_lookup_num_tokens": "the lookup drafts by default, and lookup_max bounds it",
        "generation_config": "pass its settings as keywords",
        "input_ids inputs": "the prompt is the first argument, and may be a list of token ids",
        "functions function_call": "use tools and tool_choice in chat()",
        "suffix": "the server's /infill fills in the middle",
        "skip_special_tokens": "detokenize(output.tokens) shows the control tokens",
        "lora": "adapters are named when the Generator is made",
        "model attention_mask pad_token_id return_dict_in_generate id_slot tfs_z user": _NOT_NEEDED,
        """tool_choice parallel_tool_calls enable_thinking reasoning_effort reasoning_format include_reasoning
        reasoning_budget_tokens reasoning_budget_message add_generation_prompt continue_final_message""": (
            "it is an option of chat()"
        ),
        "thinking_budget_tokens thinking_token_budget": "chat() takes reasoning_budget_tokens",
        "echo": "the text never holds the prompt; score() and prompt_logprobs give its log-probabilities",
    }
)

LOAD_HINTS = _by_name(
    {
        "model model_path pretrained_model_name_or_path": "the model is the first argument, target",
        "repo_id filename": 'name a file on the hub as "owner/repo:file.gguf" or "owner/repo:Q4_K_M"',
        "draft_model assistant_model": "the drafter is the second argument; the lookup is on by default",
        "chat_format chat_handler": 'chat_template takes Jinja text, or a name such as "llama3"',
        "lora_path lora_scale lora_base": "use lora=[(path, scale)]",
        "use_mmap use_mlock": 'load_mode is "mmap", "mlock", "mmap+mlock" or "none"',
        "offload_kqv": "use kv_offload",
        "type_k type_v": 'cache_type_k and cache_type_v take a name such as "q8_0"',
        "rope_scaling_type": 'rope_scaling is "none", "linear" or "yarn"',
        "n_threads_batch": "n_threads serves prompts too",
        "last_n_tokens_size": "repeat_last_n is an option of each request",
        "seed": "it is an option of each request",
        "logits_all": "logprobs and score() work without it",
        "verbose": "Python prints nothing, unless PYDFLASH_VERBOSE=1 asks for llama.cpp's log",
        "embedding embeddings pooling_type": _ONLY_TEXT,
        "device_map": 'device is "auto", "cpu" or a GPU such as "cuda:0"',
        "dtype torch_dtype load_in_4bit load_in_8bit quantization_config": (
            "the weights keep their file's type, which `pydflash convert --type` changes"
        ),
        "max_model_len max_seq_len": "use n_ctx",
        "trust_remote_code": "pydflash runs no code from a checkpoint",
    }
)

_METHOD_HINTS = _by_name(
    {
        "from_pretrained": 'Generator("owner/repo") and Generator("owner/repo:file.gguf") load from the hub',
        "create_completion": "use generate() or stream()",
        "create_chat_completion create_chat_completion_openai_v1": "use chat() or stream_chat()",
        "apply_chat_template": "encode(messages) gives a chat's tokens, and detokenize() their text",
        "decode batch_decode": "use detokenize()",
        "eval scores eval_logits": "score() gives a text's log-probabilities",
        "n_ctx": "use info.n_ctx",
        "n_vocab": "use info.vocab_size",
        "reset set_cache save_state load_state": "requests reuse the cache by themselves; see cache_prompt",
        "embed create_embedding": _ONLY_TEXT,
    }
)


def with_own_names(given: Mapping[str, Any], known: Set[str]) -> dict[str, Any]:
    """A request's options, under the `known` names. One that has no counterpart among those is refused."""
    options = dict(given)

    def replace(theirs: str, ours: str, value: object) -> None:
        if value is None:
            return
        if options.get(ours) is not None:
            raise BadValueError(f"{theirs} sets {ours}, so give only one of them")
        options[ours] = value

    for name in sorted(options.keys() & _SYNONYMS.keys()):
        replace(name, _SYNONYMS[name], options.pop(name))
    replace("response_format", "json_schema", schema_of_format(options.pop("response_format", None)))
    replace("n_probs", "logprobs", options.pop("n_probs", None) or None)
    if options.pop("do_sample", None) is False:  # As in transformers, the temperature then does not count.
        options["temperature"] = 0
    # OpenAI's chats have a switch here, and count the alternatives in top_logprobs.
    alternatives = options.pop("top_logprobs", None)
    if options.get("logprobs") is False:
        options["logprobs"] = None
    elif options.get("logprobs") is True:
        options["logprobs"] = alternatives or 0
    else:
        replace("top_logprobs", "logprobs", alternatives)
    if unknown := options.keys() - known:
        raise unknown_option(min(unknown), known, _REQUEST_HINTS)
    return options


def unknown_option(name: str, known: Iterable[str], hints: Mapping[str, str]) -> BadTypeError:
    near = difflib.get_close_matches(name, list(known), 1, 0.75)
    hint = hints.get(name) or (near and f"did you mean {near[0]!r}?")
    return BadTypeError(f"there is no option {name!r}" + (f"; {hint}" if hint else ""))


class _MissingMethod:
    """An attribute that is missing on the class and on its instances, and whose error has a hint."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__} has no {self._name}; {_METHOD_HINTS[self._name]}")


def with_method_hints(cls: Class) -> Class:
    for name in _METHOD_HINTS:
        setattr(cls, name, _MissingMethod(name))
    return cls
