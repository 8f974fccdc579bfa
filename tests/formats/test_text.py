import io
import json

import pytest

from pydflash.core.text import decode_text, read_prompts, read_text

TEXT = "Übersetze 日本語 🙂\n\nsecond line\n"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_way_of_saving_gives_the_same_text(encoding, line_end):
    assert decode_text(TEXT.replace("\n", line_end).encode(encoding)) == TEXT


def test_a_big_endian_mark_is_dropped():
    assert decode_text(f"\ufeff{TEXT}".encode("utf-16-be")) == TEXT


@pytest.mark.parametrize("data", ["café au lait".encode("latin-1"), b"GGUF\3\0\0\0", b"a\0b"])
def test_other_bytes_are_refused_with_the_files_name(data, tmp_path):
    (path := tmp_path / "prompt.txt").write_bytes(data)
    with pytest.raises(ValueError, match=r"prompt\.txt: not UTF-8 or UTF-16"):
        read_text(path)


@pytest.mark.parametrize("data", [b"abc\0", b"one\0two\0three\0", b"a longer prompt, then a zero.\0"])
def test_a_nul_is_named_and_not_taken_for_utf_16(data):
    with pytest.raises(ValueError, match=f"character {data.index(0) + 1} is a NUL"):
        decode_text(data)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "мой prompt.txt").write_bytes(TEXT.encode())
    assert read_text("~/мой prompt.txt") == TEXT


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode("utf-16"))))
    assert read_text("-") == TEXT


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.txt"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_json_lines(name, encoding, tmp_path):
    prompts = [TEXT, "a\u2028b", "last"]
    values = [{"set": "a", "prompt": prompts[0]}, {"prompt": prompts[1]}, prompts[2]]
    lines = "".join(f"\r\n  \r\n{json.dumps(value, ensure_ascii=False)}" for value in values)
    (tmp_path / name).write_bytes(lines.encode(encoding))
    assert read_prompts(tmp_path / name) == prompts


def test_lines_that_end_in_a_carriage_return(tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes(b"one\rtwo\r")
    assert read_prompts(path) == ["one", "two"]


def test_plain_lines(tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes(b'{a, b} is a set\r\n\r\n  "quoted"\n')
    assert read_prompts(path) == ["{a, b} is a set", '  "quoted"']


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n \n", "holds no prompts"),
        ('{"prompt": "a"}\n\n{"prompt": \n', "line 3 is not valid JSON"),
        ('{"question": "a"}', 'line 1 must be a string, or an object with a string "prompt"'),
    ],
)
def test_bad_prompt_files(text, message, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_prompts(path)
