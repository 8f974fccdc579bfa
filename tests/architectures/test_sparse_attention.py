"""Models with an indexer, on texts so long that it leaves most keys out."""

import numpy as np
import pytest

import pydflash
from tests.architectures.examine import examine
from tests.generation.rows import SAMPLED, Rows
from tests.generation.test_exact import Trial
from tests.support import drafters, vision
from tests.support.hooks import kernels

pytestmark = [
    pytest.mark.usefixtures("private_cache"),
    pytest.mark.filterwarnings("ignore:the drafter is almost never right"),
]

QWEN = "qwen4exp+flash-next"
OTHERS = "glm5-next+sparse", "deepseek32+sparse", "dots3note+sparse", "minimax-m3+sparse"
NAMES = [QWEN, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 2}


def tokens(length, seed=0):
    return np.random.default_rng(seed).integers(3, 128, length).tolist()


def load(path, draft=False, ours=True, **options):
    with kernels(ours):
        generator = pydflash.Generator(path, draft, **{"n_ctx": 256, "n_threads": 2} | options)
    assert generator.info.exact == ours, generator.info.inexact_reason
    return generator


def last_logits(generator, prompt, **options):
    with Rows() as rows:
        generator.generate(prompt, **SAMPLED | options, speculation="off", max_tokens=1)
    return rows.logits[tuple(prompt)]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_indexer_leaves_keys_out_only_beyond_its_budget(name, models, device):
    sparse = load(models.write(name), device=device)
    short, long = last_logits(sparse, tokens(13)), last_logits(sparse, tokens(90))
    sparse.close()
    dense = load(models.write(name, settings={"attention.indexer.top_k": 4096}), device=device)
    assert (last_logits(dense, tokens(13)) == short).all()
    assert np.std(last_logits(dense, tokens(90)) - long) > 0.03 * np.std(long)


@pytest.mark.parametrize("name", NAMES)
def test_chunks_slots_checkpoints_and_restored_texts_give_the_same_bits(name, models, device):
    path, first, other = models.write(name), tokens(101), tokens(70, seed=1)
    prompts = [first, other, first[:97] + tokens(9, seed=2), other + tokens(5, seed=3)]
    options = SAMPLED | {"speculation": "off", "max_tokens": 5}
    with Rows() as rows:
        plain = load(path, device=device, n_threads=1)
        expected = [plain.generate(prompt, **options).tokens for prompt in prompts]

        rows.case = "chunks of 7 in three slots"
        batched = load(path, device=device, n_ctx=512, n_parallel=3, n_batch=7)
        assert [output.tokens for output in batched.generate_batch(prompts, **options)] == expected

        rows.case = "one slot, from which each text pushes the last out"
        cached = load(path, device=device, n_parallel=1, cache_ram=64)
        outputs = [cached.generate(prompt, **options | {"cache_prompt": True}) for prompt in prompts]
    assert [output.tokens for output in outputs] == expected
    assert min(output.stats.cached_tokens for output in outputs[2:]) > 60


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_shared_prefix_and_a_saved_file_hold_the_indexers_keys(name, models, device, tmp_path):
    path, prefix = models.write(name), tokens(90)
    prompts = [prefix + tokens(3 + seed, seed) for seed in (1, 2, 3)]
    options = SAMPLED | {"speculation": "off", "max_tokens": 5}
    with Rows() as rows:
        first = load(path, device=device)
        expected = [first.generate(prompt, **options).tokens for prompt in prompts]
        first.save_conversation(prefix, tmp_path / "saved")

        rows.case = "three slots after a restore"
        second = load(path, device=device, n_ctx=512, n_parallel=3)
        assert second.restore_conversation(tmp_path / "saved").read_tokens == 0
        outputs = second.generate_batch(prompts, **options | {"cache_prompt": True})
    assert [output.tokens for output in outputs] == expected
    assert min(output.stats.cached_tokens for output in outputs) > 80


@pytest.mark.parametrize("cache_type", ["f16", pytest.param("q8_0", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NAMES)
def test_each_node_of_a_tree_is_its_path_decoded(name, cache_type, models, device):
    path = models.write(name, "Q8_0", tokenizer=True)
    options = {"device": device, "cache_type_k": cache_type, "cache_type_v": cache_type}
    trial = Trial(lambda draft, ours: load(path, draft, **options))
    trial.every_mode(tokens(30), count=16, budgets=[("chain", 7), ("tree", 24)], rejected=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("matrix_type", "settings"),
    [("F16", {}), ("F32", {"ple.ngram_size": 2, "ple.heads_per_ngram": 4, "ple.conv_kernel": 2})],
    ids=["float16 taps", "pairs of tokens"],
)
def test_other_n_gram_embeddings(matrix_type, settings, models, device):
    path = models.write(QWEN, matrix_type, settings=settings)
    outcome = examine(path, device, float32=matrix_type == "F32")
    assert outcome.verdict == "exact", outcome


def test_an_images_rows_have_llama_cpps_blocks_and_n_grams(models, device, tmp_path):
    """The image ends with the first chunk, since llama.cpp's n-grams are wrong after a cut inside one."""
    path = models.write(QWEN, tokenizer=True, settings={"ple.image_token_id": 5})
    options = {"mmproj": vision.qwen_projector(hidden=256).save(tmp_path / "mmproj.gguf"), "device": device}
    chat = [vision.asking("Look:", vision.picture(size=(32, 24)), "What is it?")]
    expected = load(path, ours=False, **options).generate(chat, **GREEDY)
    found = load(path, **options).score(chat, expected.tokens)
    errors = [abs(a.logprob - b.logprob) for a, b in zip(found.logprobs, expected.logprobs, strict=True)]
    assert max(errors) < 1e-4 if device == "cpu" else np.median(errors) < 0.05
    assert load(path, n_batch=7, **options).score(chat, expected.tokens).logprobs == found.logprobs


def test_a_dflash_drafter_reads_the_mean_of_the_residual_streams(models, device, tmp_path):
    path = models.write(QWEN, tokenizer=True)
    drafter = drafters.dflash2(hidden=256).save(tmp_path / "drafter")
    expected = load(path, device=device).generate(tokens(40), **GREEDY)
    output = load(path, drafter, device=device).generate(tokens(40), **GREEDY, speculation="tree")
    assert (output.tokens, output.logprobs) == (expected.tokens, expected.logprobs)
    assert output.stats.drafted_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [("glm5-next+sparse", {"attention.head_count_kv": [1, 0, 1]}), ("glm-dsa+sparse", {})],
)
def test_its_own_mtp_layer_drafts(name, settings, models, device):
    path = models.write(name, settings=settings | {"block_count": 3, "nextn_predict_layers": 1})
    expected = load(path, device=device).generate(tokens(40), **GREEDY)
    output = load(path, path, device=device).generate(tokens(40), **GREEDY, speculation="chain")
    assert (output.tokens, output.logprobs) == (expected.tokens, expected.logprobs)
    assert output.stats.drafted_tokens
