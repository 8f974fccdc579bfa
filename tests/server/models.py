"""A tiny target with the Qwen family's tags as tokens, and chat templates in its two styles."""

import gguf

from tests.support import targets, tokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</parameter>"]
_FIRST_TAG = tokenizer.BOS - len(TAGS)
TAG_IDS = {tag: _FIRST_TAG + i for i, tag in enumerate(TAGS)}

_TEMPLATE = """
{%- if tools %}
    {{- '<|im_start|>system\\n' + tools | tojson + '\\nCall with <tool_call>EXAMPLE<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content }}
    {%- for call in message.tool_calls %}
        {{- '[' + call.function.name }}
        {%- for key, value in call.function.arguments | items %} {{ key }}={{ value }}{% endfor %}]
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' + (reasoning_effort or '') }}
{{- '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else 'OPENING' }}"""

TEMPLATES = {
    "plain": tokenizer.CHATML,
    "json": _TEMPLATE.replace("EXAMPLE", '{"name": ...}').replace("OPENING", ""),
    "tagged": _TEMPLATE.replace("EXAMPLE", "<function=...>").replace("OPENING", "<think>\\n"),
}


def target(path, style):
    """The tags take the places of the last merged tokens."""
    model = targets.tiny()
    metadata = model.metadata
    del metadata["tokenizer.ggml.merges"][-len(TAGS) :]
    for tag, token in TAG_IDS.items():
        metadata["tokenizer.ggml.tokens"][token] = tag
        metadata["tokenizer.ggml.token_type"][token] = int(gguf.TokenType.USER_DEFINED)
    metadata["tokenizer.chat_template"] = TEMPLATES[style]
    return model.save(path)
