"""Long and odd texts get llama.cpp's tokens, without its recursion and its quadratic search."""

import contextlib
import ctypes
import itertools
from pathlib import Path
from random import Random

import gguf
import pytest

from pydflash import _native
from tests.support.tokenizer import BOS, EOS, TOKENS

# One for each set of expressions that llama.cpp gives to std::regex.
PRE_TOKENIZERS = """
    default minicpm5 deepseek-llm deepseek-coder deepseek-v3 spark2_5 youtu falcon starcoder jais-2
    poro-chat viking tekken tekken-num3 exaone-moe chameleon gpt-4o granite-embed-multi-97m tiny_aya
    superbpe bailingmoe seed-coder ufakzeka afmoe soprano zonos3 whitespace flint
""".split()  # noqa: SIM905
PARTS = [*"aZ7 \t\n\r'sé.-/<$中あ한я٣🙂\0\u0301\u00a0\u200d。", "'LL", "IMGIMGABZ", "<sentinel:1>", "1234"]


@contextlib.contextmanager
def std_regex():
    """Takes our splitter out of llama.cpp's hook."""
    library = ctypes.CDLL(str(Path(_native.__file__).parent / "lib" / "libpydflash-llama.so"))
    hook = ctypes.c_void_p.in_dll(library, "regex_split_hook")
    ours, hook.value = hook.value, None
    assert ours
    try:
        yield
    finally:
        hook.value = ours


@pytest.fixture
def load_showing_cuts(load):
    """A text's tokens show a cut only where a merge could have crossed it, so every pair has one here."""
    alphabet = sorted({TOKENS[byte] for byte in "".join(PARTS).encode()})
    pairs = list(itertools.product(alphabet, repeat=2))
    Random(0).shuffle(pairs)
    tokens = TOKENS + [a + b for a, b in pairs if a + b not in TOKENS]
    merges, types = list(map(" ".join, pairs)), [int(gguf.TokenType.NORMAL)] * len(tokens)
    vocabulary = {"tokens": tokens, "token_type": types, "merges": merges, "unknown_token_id": 0}
    return lambda pre: load(pre=pre, model=pre if pre == "whitespace" else "gpt2", **vocabulary)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_a_pre_tokenizer_cuts_as_std_regex_does_and_takes_long_runs(pre, load_showing_cuts):
    generator, random = load_showing_cuts(pre), Random(pre)
    texts = [
        "".join(part * random.choice([1, 1, 1, 2, 5]) for part in random.choices(PARTS, k=300))
        for _ in range(6)
    ]
    with std_regex():
        expected = list(map(generator.tokenize, texts))
    assert list(map(generator.tokenize, texts)) == expected
    assert generator.tokenize("".join(part * 40_000 for part in "a7 ."))


@pytest.mark.parametrize("pre", ["gpt-4o", "tekken", "deepseek-v3"])
def test_a_long_word(pre, load):
    assert load(pre=pre).tokenize("a" * 200_000) == [ord("a")] * 200_000


@pytest.mark.parametrize("ends", [False, True])
def test_a_text_with_many_special_tokens(ends, load):
    generator, random = load(add_bos_token=ends, add_eos_token=ends), Random(0)
    parts = [
        "".join(random.choices(["<|im_start|>", "<|im_", " ", "the", "\n"], k=3)) + "<|im_end|>"
        for _ in range(500)
    ]
    expected = [token for part in parts for token in generator.tokenize(part)]
    assert generator.tokenize("".join(parts), add_special=True) == [BOS] * ends + expected + [EOS] * ends
    assert generator.tokenize("<|im_end|>" * 200_000) == [EOS] * 200_000
    assert EOS not in generator.tokenize("".join(parts), parse_special=False)


def test_a_prompt_gets_no_second_start_token(load):
    generator = load(add_bos_token=True)
    assert generator.encode("<|im_start|>a") == generator.encode("a") == [BOS, ord("a")]
    assert generator.encode("<|im_start|>" * 2) == [BOS, BOS]


def test_a_lone_surrogate_is_a_replacement_character(load):
    generator = load()
    assert generator.detokenize(generator.encode("a\ud83db\0\ud83d\ude42")) == "a\ufffdb\0🙂"
    assert generator.encode([{"role": "user", "content": "\udc00"}]) == generator.encode(
        [{"role": "user", "content": "\ufffd"}]
    )
