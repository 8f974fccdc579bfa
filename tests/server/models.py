"""A tiny target with the Qwen family's tags as tokens, and chat templates in its two styles."""

import gguf

from tests.support import targets, tokenizer

VALUE_END = "\n</parameter>\n"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", VALUE_END]
_FIRST_TAG = tokenizer.BOS - len(TAGS)
TAG_IDS = {tag: _FIRST_TAG + i for i, tag in enumerate(TAGS)}

_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\n' + tools | tojson + '\nCall with <tool_call><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n' }}CALL{{ '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else 'OPENING') }}
{%- endif %}"""
_EFFORT = "{% if reasoning_effort %}Effort: {{ reasoning_effort }}.{% endif %}"
_JSON_CALL = """{{ '{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson + '}' }}"""
_TAGGED_CALL = r"""{{ '<function=' + call.function.name + '>\n' }}
    {%- for key, value in call.function.arguments | items %}
        {{- '<parameter=' + key + '>\n' + (value if value is string else value | tojson) }}
        {{- '\n</parameter>\n' }}
    {%- endfor %}</function>"""

TEMPLATES = {
    "plain": tokenizer.CHATML,
    "json": _EFFORT + _TEMPLATE.replace("CALL", _JSON_CALL).replace("OPENING", ""),
    "tagged": _EFFORT + _TEMPLATE.replace("CALL", _TAGGED_CALL).replace("OPENING", r"<think>\n"),
}


def target(path, style="plain", *, tags=TAGS, kind=gguf.TokenType.USER_DEFINED, **keys):
    """The tags take the places of the last merged tokens."""
    model = targets.tiny()
    metadata = model.metadata
    del metadata["tokenizer.ggml.merges"][-len(tags) :]
    for token, tag in enumerate(tags, tokenizer.BOS - len(tags)):
        metadata["tokenizer.ggml.tokens"][token] = tag
        metadata["tokenizer.ggml.token_type"][token] = int(kind)
    metadata["tokenizer.chat_template"] = TEMPLATES[style]
    metadata |= keys
    return model.save(path)
