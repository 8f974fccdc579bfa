"""llama.cpp's architectures give llama.cpp's logits in every mode. A few stand for each kind of op here."""

import pytest

import pydflash
from tests.architectures.examine import examine
from tests.architectures.sweep import FAILURES, PAGE, sweep, table
from tests.support.hooks import hooks

pytestmark = pytest.mark.usefixtures("private_cache")

EXACT = {
    "moshi": "a window in its only cache",
    "bitnet": "no output tensor",
    "mistral3+ministral": "the attention temperature",
    "bailingmoe2+groups": "groups of experts",
    "bloom": "ALiBi",
    "phi3": "RoPE factors that depend on the context, which is here as long as the short ones allow",
    "kimi-linear+moe": "latent attention, and a decay for each channel",
    "jamba": "a convolution and Mamba's scan",
    "mamba": "a scan that reads a matmul's partial sums",
    "qwen4exp+flash-next": "an indexer of pooled keys, and n-gram embeddings",
    "hy_v4+sparse": "an indexer of single keys that layers share, and a cast",
    "minimax-m3+sparse": "an indexer for each key head",
}


@pytest.mark.parametrize("name", EXACT)
def test_it_runs_on_our_kernels(name, models, device):
    outcome = examine(models.write(name), device)
    assert outcome.verdict == "exact", outcome


@pytest.mark.parametrize("op", ["RMS_NORM", "MUL_MAT", "ROPE"])
def test_a_stateless_op_that_we_lack_runs_on_ggml_and_stays_exact(op, models, device, monkeypatch, capfd):
    monkeypatch.setenv("PYDFLASH_DUMP", "program")
    # A setting that the importer does not know is no matter then, since ggml gets it.
    with hooks(lacked_op=op.encode(), extended_op=op.encode()):
        outcome = examine(models.write("qwen3moe+moe"), device)
    assert outcome.verdict == "exact", outcome
    assert f": ggml({op})\n" in capfd.readouterr().err


@pytest.mark.parametrize(("name", "op"), [("llama", "FLASH_ATTN_EXT"), ("mamba", "SSM_SCAN")])
def test_an_op_that_reads_a_cache_or_a_state_takes_the_whole_model_to_ggml(name, op, models):
    with hooks(lacked_op=op.encode()):
        info = pydflash.Generator(models.write(name), False, device="cpu", n_ctx=64).info
    assert info.inexact_reason == f"pydflash has no kernel for its op {op}"


@pytest.mark.slow
def test_an_op_that_we_lack_takes_a_long_prompt(models, device):
    with hooks(lacked_op=b"ROPE"):
        outcome = examine(models.write("qwen3moe+moe", "Q8_0"), device, prompt_length=600, float32=False)
    assert outcome.verdict == "exact", outcome


def test_positions_of_a_models_own_kind_are_not_taken_for_the_usual_ones(models):
    info = pydflash.Generator(models.write("sensenova_u1"), False, device="cpu", n_ctx=64).info
    assert info.inexact_reason == "pydflash has no kernel for its op ROPE in this form"


def test_experts_with_scales_run_on_our_kernels(models, device):
    outcome = examine(models.write("qwen3moe+moe", "Q8_0", scales=True), device, float32=False)
    assert outcome.verdict == "exact", outcome


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("deepseek4+moe", id="a compressed cache", marks=pytest.mark.slow),
        pytest.param("minimax-01+moe", id="a state that cannot roll back"),
        pytest.param("arwkv7+ranks", id="slots that cannot share a pass"),
    ],
)
def test_the_fallback_drafts_in_several_slots(name, models, device):
    outcome = examine(models.write(name), device)
    assert outcome.verdict == "fallback", outcome


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        pytest.param("chameleon", "only one token of a pass", marks=pytest.mark.slow),
        ("llama-embed", "not a model that writes text"),
    ],
)
def test_what_llama_cpp_cannot_generate_with_is_refused(name, reason, models):
    outcome = examine(models.write(name))
    assert outcome.verdict == "refused"
    assert reason in outcome.reason


def failures(outcomes):
    return {name: outcome for name, outcome in outcomes.items() if outcome.verdict in FAILURES}


@pytest.mark.slow
def test_the_manual_says_how_each_architecture_runs(models):
    outcomes = dict(sweep(models))
    assert not failures(outcomes)
    assert PAGE.read_text().endswith(table(outcomes)), "run python -m tests.architectures.sweep --write"


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"scales": True}, {"matrix_type": "Q8_0"}, {"prompt": 900}], ids=str)
def test_every_architecture_with_other_weights_or_a_long_prompt(options, models):
    assert not failures(dict(sweep(models, **options)))
