"""Stop strings match whatever the model writes."""

from random import Random

import pytest

from tests.support.tokenizer import BOS, MASK


def writing(tokens):
    return {"grammar": "root ::= " + " ".join(f"<[{token}]>" for token in tokens)}


@pytest.mark.parametrize(
    ("tokens", "stop", "text"),
    [
        ([*b"a", BOS, *b"b"], "<|im_start|>", "a"),
        ([*b"a\n", BOS, *b"user"], "\n<|im_start|>us", "a"),
        ([*b"ab", MASK, *b"cd"], "bc", "a"),
        (b"a\xffb", "\ufffd", "a"),
        (b"a\xffb", "\ud83d", "a"),
        (b"a\xe4\xb8b", "\ufffdb", "a"),
        (b"a\xe4\xb8", "\ufffd", "a"),
        (b"a\0b", "\0", "a"),
        (b"aabaabaac", "aabaac", "aab"),
    ],
    ids=ascii,
)
def test_a_stop_string_matches(tokens, stop, text, load):
    generator = load()
    output = generator.generate("x", **writing(tokens), stop=stop)
    assert (output.text, output.stop) == (text, stop.replace("\ud83d", "\ufffd"))
    assert "".join(generator.stream("x", **writing(tokens), stop=stop)) == text


def test_part_of_a_hidden_name_is_no_stop(load):
    output = load().generate("x", **writing([*b"a", BOS, *b"b"]), stop=["start", "<", "|>b"])
    assert (output.text, output.stop) == ("ab", None)


def test_random_bytes_against_a_search_of_the_decoded_text(load):
    generator, random = load(), Random(0)
    for _ in range(150):
        data = b"".join(random.choices([b"a", b"a", b"b", "中".encode(), b"\xe4", b"\xb8", b"\xed\xa0"], k=8))
        stop = "".join(random.choices("aab中\ufffd", k=random.randint(1, 3)))
        text = "".join(generator.stream("x", **writing(data), stop=stop))
        assert text == data.decode(errors="replace").partition(stop)[0], (data, stop)
