import json
import re
import signal

import pytest

import pydflash
from tests.cli.conftest import SMALL, greedy, user
from tests.support import targets


def test_text_goes_to_standard_output_and_the_rest_to_standard_error(ask, plain):
    result = ask("-p", "hello", "--spec-mode", "chain")
    assert (result.status, result.out) == (0, greedy(plain, [user("hello")]).text + "\n")
    device, target, kernels, drafter, figures = result.err.splitlines()
    assert device.startswith("device:  cpu (")
    assert target == "target:  target.gguf, context 256"
    assert kernels == f"kernels: {plain.info.kernels}, exact"
    facts = f"dflash2, fused path, {plain.info.kernels} layers, 7 tokens deep, drafts after the anchor's row"
    assert drafter == f"drafter: dflash2.gguf ({facts}) and lookup"
    assert re.fullmatch(
        r"16 tokens in \d+ rounds, \S+ tokens a round, \S+ tokens a second, "
        r".* accepted \(dflash2 \d+ of \d+, lookup \d+ of \d+\); .*",
        figures,
    )


def test_the_device_that_is_asked_for_is_used(ask, device):
    assert f"device:  {device} (" in ask("-p", "hello", "-dev", device.replace("cuda:", "CUDA")).err


@pytest.mark.parametrize("mode", ["auto", "chain", "tree", "off"])
def test_json_holds_the_same_seeded_sample_in_every_mode(run, pair, plain, mode):
    expected = plain.generate([user("hello")], seed=3, max_tokens=24)
    record = json.loads(run(*pair, "-p", "hello", "-s", 3, "-n", 24, "--spec-mode", mode, "--json").out)
    stats = record.pop("stats")
    assert record == {
        "text": expected.text,
        "tokens": expected.tokens,
        "finish_reason": "length",
        "logprobs": None,
        "stop": None,
        "seed": 3,
    }
    by_source = {
        f"{name}_{count}_tokens" for name in ("dflash2", "lookup") for count in ("drafted", "accepted")
    }
    assert stats.keys() == expected.stats.as_dict().keys() | by_source
    assert (stats["drafted_tokens"] > 0) == (mode != "off")


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark", "arctic"])
def test_naming_a_drafter_is_enough_to_draft(run, files, kind):
    """At a low temperature even a random drafter is sure enough for `auto` to try it."""
    request = ["-p", "hello", "-n", 32, "--temp", 0.1, "-s", 0, "--json"]
    result = run("-m", files.target, "-md", files.folder / kind, *SMALL, *request)
    assert f"({kind}, fused path" in result.err
    assert json.loads(result.out)["stats"][f"{kind}_drafted_tokens"] > 0


def test_the_block_layout_is_shown_and_can_be_overridden(ask, files):
    dspark = ("-md", files.dspark, "-p", "hello")
    assert "7 tokens deep, drafts from the anchor's row" in ask(*dspark).err
    assert (
        "6 tokens deep, drafts after the anchor's row"
        in ask(*dspark, "--draft-sample-from-anchor", "off").err
    )


def test_the_screen_shows_its_size_and_leaves_the_text(ask):
    screened = ask("-p", "hello", "--spec-mode", "chain", "--draft-screen")
    assert re.search(r"screen [\d.]+ KiB\)", screened.err)
    assert screened.out == ask("-p", "hello").out


def test_draft_sizes_reach_the_drafter(ask, files):
    def drafted(*words):
        record = json.loads(ask("-p", "hello", "-n", 64, "--json", "--spec-mode", "chain", *words).out)
        return record["stats"]["drafted_tokens"] / record["stats"]["rounds"]

    assert 1 < drafted("--draft-max", 2) <= 2 < drafted()
    assert 64 < drafted("--spec-mode", "tree", "--ddtree-budget", 100) <= 100
    assert drafted("-md", files.dspark, "--spec-draft-p-min", 0.99) < drafted("-md", files.dspark) / 2


def test_log_probabilities(ask, plain):
    expected = greedy(plain, [user("hello")], logprobs=2).logprobs
    found = json.loads(ask("-p", "hello", "--json", "--logprobs", 2).out)["logprobs"]
    assert [entry["logprob"] for entry in found] == pytest.approx([e.logprob for e in expected], abs=1e-3)
    assert [[other["token"] for other in entry["top"]] for entry in found] == [
        list(dict(e.top)) for e in expected
    ]
    assert [entry["text"] for entry in found] == [plain.detokenize([e.token]) for e in expected]


def test_constraints_and_stop_strings(ask):
    grammar = ("-p", "hello", "--grammar", r'root ::= "one\ntwo"')
    assert ask(*grammar).out == "one\ntwo\n"
    assert ask(*grammar, "-r", r"\ntw").out == "one\n"
    assert ask(*grammar, "-r", "").out == "one\ntwo\n"
    assert ask("-p", "hello", "-j", '{"const": [1]}').out.strip() == "[1]"
    assert ask("-p", "hello", "-l", f"{ord('z')}+100").out == "z" * 16 + "\n"


def test_the_system_prompt_and_raw_prompts(ask, plain, files, tmp_path):
    (tmp_path / "system").write_text("Be brief.\n")
    chat = greedy(plain, [{"role": "system", "content": "Be brief."}, user("hello")]).text + "\n"
    assert (
        ask("-p", "hello", "-sys", "Be brief.").out
        == ask("-p", "hello", "-sysf", tmp_path / "system").out
        == chat
    )
    raw = greedy(plain, "hello").text + "\n"
    assert ask("-p", "hello", "-no-cnv").out == ask("-p", "hello", "-m", files.bare).out == raw != chat
    assert ask("-p", r"a\n", "-no-cnv", "--no-escape").out == greedy(plain, r"a\n").text + "\n"


def test_the_template_gets_its_variables(ask, plain, tmp_path):
    target = targets.tiny()
    target.metadata["tokenizer.chat_template"] = "{{ word }} {{ enable_thinking }} {{ messages[0].content }}"
    words = (
        "-m",
        target.save(tmp_path / "t.gguf"),
        "--chat-template-kwargs",
        '{"word": "so"}',
        "-rea",
        "off",
    )
    assert ask("-p", "hello", *words).out == greedy(plain, "so False hello").text + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_is_the_same_however_it_comes(ask, plain, tmp_path, monkeypatch, encoding):
    saved = "- héllo\r\nthere\r\n".encode(encoding)
    (tmp_path / "my prompt").write_bytes(saved)
    monkeypatch.setenv("HOME", str(tmp_path))
    results = [
        ask("-p", r"- héllo\nthere"),
        ask("-f", "~/my prompt"),
        ask("-f", "-", stdin=saved),
        ask(stdin=saved),
    ]
    assert {result.out for result in results} == {greedy(plain, [user("- héllo\nthere")]).text + "\n"}


def test_a_target_alone_drafts_from_its_text(run, files):
    alone = ("-m", files.target, *SMALL, "-p", "hello", "-n", 2)
    usual = run(*alone).err
    assert "drafter: lookup" in usual and "warning" not in usual
    quiet = run(*alone, "--spec-type", "none").err
    assert "drafter: none" in quiet and "warning" not in quiet


def test_a_full_context_is_explained(ask):
    assert "warning: the context of 32 tokens is full" in ask("-p", "hello", "-c", 32, "-n", -1).err
    assert "warning" not in ask("-p", "hello", "-c", 32, "-n", 2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-m", "missing.gguf"], "no such model file or folder: missing.gguf"),
        (["-md", __file__], "GGUF"),
        (["-dev", "CUDA99"], "cuda:99"),
        (["--spec-type", "draft-dspark"], "the drafter is dflash2"),
        (["--top-p", "2"], "top_p"),
        (["--temp", "nan"], "temperature"),
        (["-c", "9" * 30], "n_ctx"),
        (["--ddtree-budget", "1000"], "255"),
        (["-ctk", "q9"], "q9"),
        (["-sm", "tensor"], "split_mode"),
        (["-l", "999999+1"], "999999"),
        (["--grammar", "root ::= ("], "grammar"),
        (["-j", "{"], "not JSON"),
        (["-p", "x" * 300], "the context of 256"),
    ],
)
def test_a_failure_is_one_line_that_names_the_cause(ask, words, message):
    assert message in ask("-p", "hello", *words).error()


def test_no_prompt_is_an_error(ask):
    assert "there is no prompt" in ask().error()
    assert "the prompt is empty" in ask("-p", "").error()
    assert "standard input: not UTF-8" in ask(stdin=b"\xff\xff\xff").error()


@pytest.mark.parametrize(
    "flags",
    [
        ["--chat-template", "llama3"],
        ["--no-jinja", "--chat-template", "{{ '<|start_header_id|><|end_header_id|>' }}"],
    ],
)
def test_built_in_templates(ask, plain, flags):
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    prompt = f"{header('user')}hi<|eot_id|>{header('assistant')}"
    assert json.loads(ask("-p", "hi", "--json", *flags).out)["tokens"] == greedy(plain, prompt).tokens


def test_ctrl_c_ends_a_long_prompt_before_it_has_been_read(ask, monkeypatch):
    unfinished, step = [], pydflash.Generator.step

    def interrupted(generator):
        unfinished.append(step(generator))
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(pydflash.Generator, "step", interrupted)
    result = ask("-no-cnv", "-p", "x" * 2000, "-c", 2048, "-n", 1)
    assert (result.status, result.out, unfinished) == (130, "\n", [True])


def test_version_and_help(run):
    assert run("--version").out.startswith(f"pydflash {pydflash.__version__} (llama.cpp ")
    result = run("--help")
    assert result.status == 0
    assert all(word in result.out for word in ("serve", "--ddtree-budget")) and "--rpc" not in result.out


def test_the_log_can_go_to_a_file_alone_and_an_error_is_still_shown(ask, tmp_path):
    flags = ["--log-disable", "--log-file", file := tmp_path / "log"]
    usual, quiet = ask("-p", "hi"), ask("-p", "hi", *flags)
    assert (quiet.out, quiet.err) == (usual.out, "")
    logged = [line.split(" ", 1)[1] for line in file.read_text().splitlines()]
    assert logged[:-1] == usual.err.splitlines()[:-1] and logged[-1].startswith("16 tokens")
    assert "the prompt is empty" in ask("-p", "", *flags).error()
    assert "takes at most" in ask("-p", "x" * 300, *flags).error() and "takes at most" in file.read_text()
    assert "No such file" in ask("-p", "hi", "--log-file", tmp_path / "no" / "log").error()
    assert "device:" in ask("-p", "hi").err
