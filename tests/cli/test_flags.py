import inspect
import math
import re
import shlex
from typing import Annotated

import pytest

import pydflash
from pydflash.generation.load_options import LoadOptions
from pydflash.generation.options import Option
from pydflash.terminal import flags, values
from pydflash.terminal.load_flags import load_keywords
from pydflash.terminal.parser import Parser


def parse(line):
    parser = Parser()
    flags.add_model_flags(parser)
    flags.add_sampling_flags(parser)
    return parser.parse_args(shlex.split(line) if isinstance(line, str) else line)


def keywords(line):
    names = {*inspect.signature(pydflash.Generator).parameters, *LoadOptions.__optional_keys__}
    return flags.given(parse(line), names)


def test_without_flags_the_defaults_are_the_apis():
    assert flags.request_options(parse("")) == {}
    assert keywords("") == {"draft_screen": False}


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("-n 5 -s 7 --temp 0", {"max_tokens": 5, "seed": 7, "temperature": 0}),
        ("--n-predict -2 --seed -1", {"max_tokens": -1, "seed": -1}),
        ("--top_k 3 --top-p=0.5 --min-p 1e-2", {"top_k": 3, "top_p": 0.5, "min_p": 0.01}),
        ("--repeat-penalty 1.5 --repeat-last-n -1", {"repeat_penalty": 1.5, "repeat_last_n": -1}),
        (
            "--presence-penalty -1e-1 --frequency-penalty 2",
            {"presence_penalty": -0.1, "frequency_penalty": 2},
        ),
        ("-l 5+1 --logit-bias 9-inf -l 5+0.5", {"logit_bias": {5: 1.5, 9: -math.inf}}),
        ("--ignore-eos --n-probs 3", {"ignore_eos": True, "logprobs": 3}),
        (r"-r --- -r -- -r -n --stop 'a=\n'", {"stop": ["---", "--", "-n", "a=\n"]}),
        ("-r '' -r a", {"stop": ["a"]}),
        (r"--no-escape -r '\n'", {"stop": ["\\n"]}),
        (r"""--grammar 'root ::= "\n"'""", {"grammar": r'root ::= "\n"'}),
        ("--samplers 'Top-K;temp' --typical 0.5", {"samplers": ["top_k", "temperature"], "typical_p": 0.5}),
        ("--sampler-seq dx --mirostat-lr 1", {"samplers": ["dry", "xtc"], "mirostat_eta": 1}),
        (r"--dry-sequence-breaker a --dry-sequence-breaker '\n'", {"dry_sequence_breakers": ["a", "\n"]}),
        ("--dry-sequence-breaker a --dry-sequence-breaker none", {"dry_sequence_breakers": []}),
        (
            "--context-shift --keep 3 --no-cache-prompt",
            {"context_shift": True, "n_keep": 3, "cache_prompt": False},
        ),
        ("-j {}", {"json_schema": "{}"}),
        (
            """--chat-template-kwargs '{"a": 1}' -rea off""",
            {"chat_template_kwargs": {"a": 1, "enable_thinking": False}},
        ),
        ("--spec-mode tree --ddtree-budget 22", {"speculation": "tree", "tree_budget": 22}),
        *(
            (f"{flag} 4", {"draft_max": 4})
            for flag in ("--spec-draft-n-max", "--draft-max", "--draft-n", "--draft")
        ),
        *((f"{flag} 0.5", {"draft_p_min": 0.5}) for flag in ("--spec-draft-p-min", "--draft-p-min")),
    ],
)
def test_request_flags(line, options):
    assert flags.request_options(parse(line)) == options


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-m a -md b", {"target": "a", "draft": "b"}),
        ("-hf a/b:Q4_K_M -hfd a/c", {"target": "a/b:Q4_K_M", "draft": "a/c"}),
        ("-md MTP/c.gguf -hfd a/c:Q8_0", {"draft": "a/c:MTP/c.gguf"}),
        (
            "-c 0 -b 7 -ub 3 -t 2 -np 4",
            {"n_ctx": 0, "n_batch": 7, "n_ubatch": 3, "n_threads": 2, "n_parallel": 4},
        ),
        ("-t -1 -np -1 -ngl auto -fa auto", {}),
        ("-ngl all -mg 1 -nkvo", {"n_gpu_layers": -1, "main_gpu": 1, "kv_offload": False}),
        ("-ot a=b=CPU,c=CUDA0 -ncmoe 0", {"override_tensor": [("a=b", "CPU"), ("c", "CUDA0")]}),
        ("--lora a,b --lora-scaled c:d:-0.5", {"lora": [("a", 1), ("b", 1), ("c:d", -0.5)]}),
        ("--rope-scaling yarn --rope-scale 4", {"rope_scaling": "yarn", "rope_freq_scale": 0.25}),
        ("-fitt 1,2 -fitc 9 -cram -1", {"fit_target": [1, 2], "fit_ctx": 9, "cache_ram": -1}),
        ("-ngl 0", {"n_gpu_layers": 0}),
        ("-dev none", {"device": "cpu"}),
        ("-dev CUDA0", {"device": "cuda:0"}),
        ("-dev cuda:1,CUDA2", {"device": "cuda:1,cuda:2"}),
        ("-dev Vulkan0", {"device": "Vulkan0"}),
        ("-fa -ctk q8_0 -ctv f16", {"flash_attn": True, "cache_type_k": "q8_0", "cache_type_v": "f16"}),
        ("-fa off", {"flash_attn": False}),
        ("-sm row -ts 3,1/0.5", {"split_mode": "row", "tensor_split": [3, 1, 0.5]}),
        ("--spec-type draft-dflash --draft-screen", {"spec_type": "draft-dflash", "draft_screen": True}),
        ("--spec-type draft-dflash --spec-type ngram-map-k", {"spec_type": "draft-dflash,ngram-map-k"}),
        ("--spec-default --spec-ngram-mod-n-match 24 --spec-ngram-mod-n-min 48", {"spec_type": "ngram-mod"}),
        ("--draft-sample-from-anchor off", {"sample_from_anchor": False}),
    ],
)
def test_model_flags(line, expected):
    assert keywords(line) == {"draft_screen": False} | expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--fit off --no-mmap", {"load_mode": "none", "n_gpu_layers": -1, "n_ctx": 0}),
        ("-ngl 9 --mlock", {"load_mode": "mmap+mlock"}),
        ("-ngl 9 --mlock --no-mmap", {"load_mode": "mlock"}),
        ("-ngl 9 -dio", {"load_mode": "dio"}),
        ("-ngl 9 -hf a/b -hff sub/b.Q4_0.gguf", {"target": "a/b:sub/b.Q4_0.gguf"}),
    ],
)
def test_flags_that_go_together(line, expected):
    assert load_keywords(parse(line)) == expected


@pytest.mark.parametrize(
    ("line", "moved"),
    [
        ("--cpu-moe", ["blk.1.ffn_up_exps", "blk.10.ffn_gate_up_exps"]),
        ("-ncmoe 2", ["blk.1.ffn_up_exps"]),
        ("-ncffn 2", ["blk.1.ffn_down"]),
    ],
)
def test_which_tensors_stay_on_the_cpu(line, moved):
    names = ["blk.1.ffn_up_exps", "blk.10.ffn_gate_up_exps", "blk.1.ffn_down", "blk.1.ffn_up_shexp"]
    patterns = "|".join(pattern for pattern, _ in keywords(line)["override_tensor"])
    assert [name for name in names if re.search(patterns, f"{name}.weight")] == moved


def test_a_grammar_and_a_schema_come_from_files(tmp_path):
    (tmp_path / "saved").write_text("one\r\ntwo\r\n", "utf-16", newline="")
    assert flags.request_options(parse(["--grammar-file", f"{tmp_path}/saved"])) == {"grammar": "one\ntwo"}
    assert flags.request_options(parse(["-jf", f"{tmp_path}/saved"])) == {"json_schema": "one\ntwo"}


def test_escapes_are_llama_cpps():
    assert values.unescape(r"\n\r\t\'\"\\n \x41\xc3\xa9 é") == "\n\r\t'\"\\n Aé é"
    assert values.unescape("\\d \\x4 \\xzz \\") == "\\d \\x4 \\xzz \\"
    with pytest.raises(ValueError, match="--no-escape"):
        values.unescape(r"\xff")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tem 0", "no flag --tem; did you mean --temp?"),
        ("-ng 1", "no flag -ng"),
        ("-n5", "no flag -n5"),
        ("--control-vector a.gguf", "does not have --control-vector: it would change the text"),
        ("--audio a.wav", "reads only text and images"),
        ("-ot exps", "a pattern and a device"),
        ("-ncmoe -1", "a number of layers"),
        ("--lora-scaled a.gguf", "FILE:SCALE"),
        ("--rope-scale 0", "above 0"),
        ("--chat-template llama-3", "a Jinja template or one of"),
        ("--temp", "--temperature: expected one argument"),
        ("--temp warm", "'warm'"),
        ("--temp --", "invalid float value: '--'"),
        ("-n 1.5", "expected an integer, not '1.5'"),
        ("-fa perhaps", "expected on, off or auto"),
        ("-ts 1,x", "such as 3,1"),
        ("-l 5", "15043+1"),
        ("-l 5+", "15043+1"),
        ("-hf model.gguf", "user/model"),
        ("-m a -hf b/c", "not allowed with"),
        ("--grammar a -j {}", "not allowed with"),
        ("--grammar-file /dev/null", "/dev/null holds no grammar"),
        ("--json --show-drafts", "not allowed with"),
        ("--spec-mode fast", "invalid choice"),
        ("--chat-template-kwargs [1]", "expected a JSON object"),
        ("--chat-template-kwargs {", "not JSON"),
        ("-f missing.txt", "missing.txt: No such file"),
        ("-p \udcff", "not UTF-8"),
        ("-p a --logprobs 1", "needs --json"),
        ("-p a -no-cnv -sys b", "-no-cnv turns off"),
        ("-p tell me", "'me' is no command"),
    ],
)
def test_a_bad_command_line_is_refused_in_one_line(run, line, message):
    assert message in run(*line.split()).error(status=2)


def test_a_pasted_command_line_runs_if_its_text_would_be_the_same(ask):
    pasted = ask("-p", "hi", "--jinja", "--mirostat", 0, "--typical", "1.0", "--top-nsigma", -1, "-ngld", 99)
    assert (pasted.status, pasted.out) == (0, ask("-p", "hi").out)
    warnings = [line for line in pasted.err.splitlines() if line.startswith("warning: -")]
    assert warnings == ["warning: -ngld has no effect in pydflash"]


def test_a_large_tree_budget_raises_the_generators_limit(pair):
    with flags.make_generator(parse([*pair, "--ddtree-budget", "100"]), n_parallel=2) as generator:
        assert (generator.info.max_tree_budget, generator.info.n_parallel) == (100, 2)


def test_a_new_option_needs_only_its_declaration(monkeypatch):
    declaration = Annotated[float | None, Option("a made-up sampler")]
    monkeypatch.setitem(pydflash.Options.__annotations__, "top_z", declaration)
    assert parse("--top-z 0.5").top_z == 0.5
