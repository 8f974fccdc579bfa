"""Chats in `Generator`: which template it takes, and its defaults."""

import subprocess
import sys

import gguf
import pytest

from pydflash import ModelError, _native
from tests.chat.replies import load
from tests.server import models
from tests.support.llama_source import LLAMA_SOURCE
from tests.support.tokenizer import BOS, CHATML, EOS

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "clock", "description": "Tells the time."}}]


def bundled(name):
    file = LLAMA_SOURCE / "models" / "templates" / f"{name}.jinja"
    return file.read_text() if file.exists() else pytest.skip("needs the pinned llama.cpp source")


def prompt(generator, *arguments):
    return generator.detokenize(generator.encode(*arguments))


def test_a_template_without_tools_gets_them_and_past_calls_as_text(target):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": "{}"}}]}
    with load(target) as generator:
        text = prompt(generator, [*HELLO, call, {"role": "tool", "content": "Noon."}], TOOLS)
    assert "Tells the time." in text
    assert '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>' in text
    assert "user\n<tool_response>\nNoon.\n</tool_response>" in text


def test_gemma_2_takes_a_system_message(target):
    with load(target, chat_template=bundled("google-gemma-2-2b-it")) as generator:
        assert "user\nBe brief.\nHello<" in prompt(
            generator, [{"role": "system", "content": "Be brief."}, *HELLO]
        )


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("Qwen-QwQ-32B", "assistant\n<think>\n"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "<think>\n"),
        ("deepseek-ai-DeepSeek-V3.1", "<think>"),
        ("deepseek-ai-DeepSeek-V4", "<think>"),
        ("google-gemma-4-31B-it", "<|turn>model\n"),
    ],
)
def test_a_model_that_can_think_does(target, name, ending):
    with load(target, chat_template=bundled(name)) as generator:
        assert prompt(generator, HELLO).endswith(ending)
        assert not prompt(generator, HELLO, None, {"enable_thinking": False}).endswith(ending)


def test_a_chats_text_shows_the_control_tokens_of_its_reasoning(tmp_path, private_cache):
    file = models.target(tmp_path / "target.gguf", "tagged", kind=gguf.TokenType.CONTROL)
    options = {"max_tokens": 1, "logit_bias": {models.TAG_IDS["</think>"]: 100}}
    with load(file) as generator:
        assert generator.generate(HELLO, **options).text == "</think>"
        assert generator.generate("Hello", **options).text == ""


def test_a_built_in_template_by_its_name(target):
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    asked = f"{header('user')}Hello<|eot_id|>{header('assistant')}"
    with load(target, chat_template="llama3") as generator:
        assert prompt(generator, HELLO) == asked
        assert prompt(generator, [*HELLO, {"role": "assistant", "content": "Hi,"}]) == asked + "Hi,"
        assert "Tells the time." in prompt(generator, HELLO, TOOLS)
        text = "a\0b<|im_end|>"
        tokens = generator.encode([{"role": "user", "content": text}])
        assert text in generator.detokenize(tokens) and EOS not in tokens


def test_every_built_in_template_shows_the_question():
    from pydflash.generation.chat.request import ChatInputs

    names = _native.builtin_chat_templates()
    assert {"chatml", "llama2", "gemma", "phi3"} <= set(names)
    for name in names:
        assert b"Hello" in ChatInputs(HELLO).render(_native.ChatRenderer(name, [], "", "")).text(), name


def test_without_jinja_the_built_in_template_that_resembles_the_source_is_used(target):
    with load(target, chat_template="{% broken %}" + CHATML, jinja=False) as generator:
        assert generator.encode(HELLO)[0] == BOS
        assert prompt(generator, HELLO) == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    with (
        load(target, chat_template="{{ 1 }}", jinja=False) as generator,
        pytest.raises(ModelError, match="--jinja"),
    ):
        generator.encode(HELLO)


def test_a_misspelt_name_is_no_template(target):
    with load(target, chat_template="llama-3") as generator, pytest.raises(ValueError, match="neither Jinja"):
        generator.encode(HELLO)


def test_chats_need_none_of_the_servers_packages_nor_jinja2():
    code = "import sys, pydflash.generation.chat.prompt; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"jinja2", "pydantic", "fastapi", "pydflash.server"}.isdisjoint(modules.split())
