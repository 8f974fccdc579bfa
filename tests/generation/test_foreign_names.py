"""Names from the server, transformers and llama-cpp-python work, or get a hint."""

import pytest

import pydflash

BASE = {"seed": 1, "temperature": 1.5, "max_tokens": 12}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_tokens": None, "max_new_tokens": 3}, {"max_tokens": 3}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"repetition_penalty": 0.01, "do_sample": True}, {"repeat_penalty": 0.01}),
        ({"mirostat_mode": 2, "mirostat_tau": 0.1}, {"mirostat": 2, "mirostat_tau": 0.1}),
        ({"guided_grammar": 'root ::= "ab"', "stop_strings": "b"}, {"grammar": 'root ::= "ab"', "stop": "b"}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"n_probs": 2}, {"logprobs": 2}),
    ],
)
def test_a_foreign_option_has_the_effect_of_ours(theirs, ours, rig):
    def result(options):
        output = rig.plain().generator.generate("abc", **BASE | options)
        return output.tokens, output.logprobs

    assert result(theirs) == result(ours) != result({})


@pytest.mark.parametrize(
    ("options", "error", "hint"),
    [
        ({"max_new_tokens": 1, "max_tokens": 2}, ValueError, "max_new_tokens sets max_tokens"),
        ({"num_return_sequences": 2}, TypeError, "generate_batch"),
        ({"max_length": 9}, TypeError, "max_tokens counts"),
        ({"tool_choice": "auto"}, TypeError, r"option of chat\(\)"),
        ({"temprature": 0}, TypeError, "did you mean 'temperature'"),
        ({"zzz": 0}, TypeError, "no option 'zzz'$"),
    ],
)
def test_an_option_without_a_counterpart_gets_a_hint(options, error, hint, rig):
    with pytest.raises(error, match=hint):
        rig.plain().generator.generate("abc", **options)


@pytest.mark.parametrize(
    ("keyword", "hint"),
    [("model_path", "first argument"), ("chat_format", "chat_template"), ("n_thread", "mean 'n_threads'")],
)
def test_a_foreign_keyword_gets_its_hint_before_any_model_is_fetched(keyword, hint):
    with pytest.raises(TypeError, match=hint):
        pydflash.Generator("no/such-model", **{keyword: "x"})


def test_a_foreign_method_is_missing_and_names_ours(rig):
    with pytest.raises(AttributeError, match="owner/repo"):
        pydflash.Generator.from_pretrained("x")
    with pytest.raises(AttributeError, match=r"use chat\(\)"):
        rig.plain().generator.create_chat_completion([])
