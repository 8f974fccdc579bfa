"""A small model or an MTP layer as the drafter: the drafts are NumPy's, and the text is plain decoding's."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from pydflash import ModelError, formats
from tests.formats.dialects import target_folder
from tests.generation.expected import paths_of
from tests.generation.plain import DEFAULTS, SEEDED
from tests.generation.rig import DRAFTER_ALONE, MODES, N_CTX, finish, narrowed, random_prompt, rounds, target
from tests.server.servers import llama_server
from tests.support import targets
from tests.support.hooks import hooks, kernels
from tests.support.reference import architectures
from tests.support.reference.layers import log_softmax, ranking
from tests.support.reference.noise import gumbel
from tests.support.tokenizer import MASK

PROMPT = random_prompt(20)
CANDIDATES = 8
SMALL = {"dense": "qwen3", "sliding": targets.SLIDING, "hybrid": targets.HYBRID, "moe": targets.MOE}
MTP_TARGETS = {
    "mtp": "narrow hybrid",
    "mtp beside": "narrow hybrid",
    "mtp full": "narrow mellum",
    "mtp sliding": "narrow sliding mellum",
}


@cache
def small(kind):
    model = targets.tiny(SMALL[kind], seed=5, hidden=64, layers=2, ffn=64, window=12)
    return narrowed(targets.routed_by_token(model) if kind == "moe" else model, "output.weight")


@cache
def with_mtp(name="mtp"):
    model = targets.with_mtp_layer(target(MTP_TARGETS[name]))
    return targets.routed_by_token(model) if model.architecture == targets.MELLUM else model


class Pair:
    """A target, and a drafter with its reference."""

    def __init__(self, rig, name, folder, ours=True):
        self.rig, self.name = rig, name
        self.plain = rig.plain(MTP_TARGETS.get(name, "narrow qwen3"), ours=ours)
        if name == "mtp beside":
            self.files = "narrow hybrid", targets.mtp_layer_alone(with_mtp()).save(folder / "mtp-tiny.gguf")
        elif name in MTP_TARGETS:
            self.files = with_mtp(name).save(folder / "whole.gguf"), None
        else:
            self.files = "narrow qwen3", small(name).save(folder / "small.gguf")

    def load(self, **options):
        return self.rig.load(
            *self.files, spec_type="draft-mtp" if "mtp" in self.name else "draft-simple", **options
        )

    def children(self, text, path, temperature=0, seed=0):
        if "mtp" in self.name:
            logits = architectures.mtp_logits(with_mtp(self.name), text, path)
        else:
            logits = architectures.logits(small(self.name), [*text, *path])[-1]
        ids = ranking(logits)[:CANDIDATES]
        scores = logits[ids] / (temperature or 1) + bool(temperature) * gumbel(
            seed, len(text) + len(path), ids
        )
        return dict(zip(ids.tolist(), log_softmax(scores), strict=True))

    def check_draft(self, text, draft, **sampling):
        """Each node's children are the reference's best, with its probabilities."""
        paths, slack = {(): 0} | paths_of(draft), 1e-3 if self.rig.exact else 0.1
        for parent in {path[:-1] for path in paths if path}:
            expected = self.children(text, parent, **sampling)
            drafted = {
                path[-1]: paths[path] - paths[parent] for path in paths if path and path[:-1] == parent
            }
            best = sorted(expected.values(), reverse=True)[: len(drafted)]
            np.testing.assert_allclose(list(drafted.values()), best, atol=slack)
            own = [expected.get(token, best[-1]) for token in drafted]
            np.testing.assert_allclose(own, best, atol=slack)
            assert drafted.keys() <= expected.keys() or not self.rig.exact

    def check(self, generator, prompt, every=3, **options):
        options = {"speculation": "tree", "tree_budget": 12, "draft_max": 4, "max_tokens": 14} | options
        found = rounds(generator, prompt, **options)
        for before, chunk in found[:-1:every]:
            assert chunk.draft
            self.check_draft(before, chunk.draft, **{key: options[key] for key in SEEDED if key in options})
        text = found[-1][0] + found[-1][1].tokens
        expected = self.plain.generate(prompt, **options).tokens
        self.plain.check_parting(text[len(prompt) :], expected, prompt, **options)
        return text, found[-1][1].stats


@pytest.fixture
def pair(rig, tmp_path):
    return lambda name, **options: Pair(rig, name, tmp_path, **options)


@pytest.mark.parametrize("name", [*SMALL, *MTP_TARGETS])
def test_drafts_are_the_references(name, pair):
    pair = pair(name)
    generator, accepted = pair.load(), 0
    info = generator.info
    assert (info.draft_kind, info.draft_kernels) == ("mtp" if "mtp" in name else "simple", info.kernels)
    assert info.exact, info.inexact_reason
    assert (info.draft_weight_bytes == 0) == (pair.files[1] is None)
    for options in {"speculation": "chain"}, {}, SEEDED:
        accepted += pair.check(generator, PROMPT, **options)[1].accepted_tokens
    assert accepted


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", ["dense", "mtp", "mtp full"])
def test_drafts_on_ggmls_kernels(name, padded, pair):
    pair = pair(name, ours=False)
    with kernels(False), hooks(fixed_shapes=padded):
        generator = pair.load(n_parallel=2)
    assert generator.info.draft_kernels == "ggml"
    pair.check(generator, PROMPT, speculation="chain" if name == "mtp" else "tree")


def test_the_tiny_mixtures_route_each_token_to_few_experts_and_far_from_a_tie(monkeypatch):
    def experts(kind, settings, layer, x):
        scores.extend(x @ layer["ffn_gate_inp.weight"].T)
        return reference(kind, settings, layer, x)

    reference, scores = architectures.experts, []
    monkeypatch.setattr(architectures, "experts", experts)
    architectures.mtp_logits(with_mtp("mtp sliding"), random_prompt(100), [])
    assert np.diff(np.sort(scores)).min() > 0.1
    assert len({frozenset(row[: targets.USED_EXPERTS]) for row in ranking(np.array(scores))}) == 15


def test_a_tree_holds_the_most_probable_paths(pair):
    pair = pair("dense")
    (before, chunk), *_ = rounds(pair.load(), PROMPT, speculation="tree", tree_budget=6, max_tokens=12)
    paths = {(): 0} | paths_of(chunk.draft)
    assert len(paths) == 7
    for path, logprob in paths.items():
        left_out = (own for token, own in pair.children(before, path).items() if (*path, token) not in paths)
        assert logprob + max(left_out) < min(paths.values()) + 0.1 * (not pair.rig.exact)


@pytest.mark.parametrize("name", ["dense", "sliding", "hybrid", "mtp", "mtp sliding"])
def test_a_prompt_cache_that_grows_and_rewinds(name, pair):
    pair, prompt = pair(name), random_prompt(90)
    generator, options = pair.load(n_batch=32), {"max_tokens": 6, "every": 9}
    text, _ = pair.check(generator, prompt, **options)
    text += generator.generate(text, **DEFAULTS | {"speculation": "off", "max_tokens": 80}).tokens
    assert pair.check(generator, [*text, 5], **options)[1].cached_tokens == len(text) - 1
    cancelled = generator.submit(text[:50] + random_prompt(99, seed=1))
    generator.step()
    cancelled.cancel()
    for other in prompt, prompt, [*prompt[:87], 1, 2], prompt[:30], prompt[:2], prompt[:1]:
        pair.check(generator, other, **options)


@pytest.mark.parametrize("name", ["dense", "hybrid", "mtp", "mtp sliding"])
def test_a_chat_returns_from_host_memory_with_its_drafts(name, pair):
    pair, options = pair(name), {"max_tokens": 6, "every": 9}
    generator = pair.load(cache_ram=64)
    chats = [pair.check(generator, random_prompt(40, seed), **options)[0] for seed in (1, 2)]
    for text in chats:
        assert pair.check(generator, [*text, 5], **options)[1].cached_tokens >= len(text) - 2


@pytest.mark.parametrize("name", ["dense", "sliding", "hybrid", "mtp", "mtp full"])
def test_slots_in_every_mode_beside_the_lookup(name, pair, rig):
    pair, asked = pair(name), []
    generator = rig.load(*pair.files, n_parallel=3, spec_type="draft-mtp,lookup" if "mtp" in name else None)
    assert generator.info.draft_sources == (generator.info.draft_kind, "lookup")
    for i, mode in enumerate(2 * MODES):
        options = {"speculation": mode, "max_tokens": 10 + i, "logprobs": 1} | (SEEDED if i % 3 else {})
        options |= DRAFTER_ALONE | {"draft_max": 3} if i < 4 else {"grammar": "root ::= [a-j]+"}
        prompt = random_prompt(3 + 9 * i, seed=i)
        asked.append((generator.submit(prompt, **DEFAULTS | options), prompt, options))
        generator.step()
    finish(generator)
    request, prompt, _ = asked[MODES.index("chain")]
    first, second, *_ = request.poll()
    pair.check_draft(prompt + first.tokens, second.draft, **SEEDED)
    for request, prompt, options in asked:
        pair.plain.check(request.result(), prompt, **options)


@pytest.mark.parametrize("name", ["llama", "sliding", "hybrid"])
def test_a_target_that_drafts_for_itself_is_always_right(name, rig):
    generator = rig.load(name, rig.target_file(name), spec_type="draft-simple", draft_max=11)
    stats = rig.plain(name).compare(generator, PROMPT, speculation="chain", max_tokens=97).stats
    assert (stats.rounds, stats.accepted_tokens) == (8, 88)


def test_drafts_stop_at_the_drafters_last_position(rig, tmp_path):
    file = targets.tiny(targets.POSITION_TABLE, context=30).save(tmp_path / "small.gguf")
    generator = rig.load("llama", file, spec_type="draft-simple")
    found = rounds(generator, PROMPT, speculation="tree")
    assert [chunk.draft is not None for _, chunk in found] == [len(before) <= 30 for before, _ in found]
    rig.plain().compare(generator, random_prompt(50), speculation="chain")


def with_tokens(model, tokens):
    """New tokens get the largest logits."""
    added = len(tokens) - len(model.embedding)
    tables = {name: model.tensors[name] for name in ("token_embd.weight", "output.weight")}
    tables = {name: np.r_[table, 9 * table[97 : 97 + added]] for name, table in tables.items()}
    types = model.metadata["tokenizer.ggml.token_type"] + [1] * added
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    return replace(model, metadata=model.metadata | keys, tensors=model.tensors | tables)


def test_another_vocabulary_is_refused_with_the_first_difference(rig, tmp_path):
    tokens = small("dense").metadata["tokenizer.ggml.tokens"]
    file = with_tokens(small("dense"), [*tokens[:97], "b", "a", *tokens[99:]]).save(tmp_path / "other.gguf")
    message = "token 97 is 'b' in the drafter's vocabulary, but 'a' in the"
    with pytest.raises(ModelError, match=message):
        rig.load("llama", file)
    (problem,) = formats.fit(rig.target_file("llama"), file).problems
    assert message in problem


@pytest.mark.parametrize("added", [["[PAD300]", "[PAD301]"], ["<image_soft_token>", "more"]], ids=str)
def test_either_vocabulary_may_have_more_tokens(added, rig, tmp_path):
    tokens = [*small("dense").metadata["tokenizer.ggml.tokens"], *added]
    larger = with_tokens(small("dense"), tokens).save(tmp_path / "larger.gguf")
    output = rig.plain().compare(rig.load("llama", larger), PROMPT, speculation="tree", **DRAFTER_ALONE)
    assert output.stats.drafted_tokens
    generator = rig.load(larger, rig.target_file("llama"))
    assert max(rig.plain(larger).compare(generator, [301, *PROMPT], speculation="tree").tokens) >= 300


def test_a_fine_tune_may_put_its_tokens_in_the_place_of_padding_and_special_ones(rig, tmp_path):
    tokens = small("dense").metadata["tokenizer.ggml.tokens"]
    base = with_tokens(small("dense"), [*tokens, "[PAD300]"]).save(tmp_path / "base.gguf")
    renamed = ["<|tool|>" if token == MASK else text for token, text in enumerate(tokens)]
    tuned = with_tokens(small("dense"), [*renamed, "more"]).save(tmp_path / "tuned.gguf")
    output = rig.plain(tuned).compare(rig.load(tuned, base), PROMPT, speculation="chain", **DRAFTER_ALONE)
    assert output.stats.tokens_per_round > 6


def test_what_cannot_draft_is_refused_by_name(pair, rig, tmp_path):
    alone, hybrid = pair("mtp beside").files[1], pair("hybrid").files[1]
    (tmp_path / "lone").mkdir()
    with pytest.raises(ModelError, match="has no MTP layer; name the file that holds it"):
        rig.load(target("hybrid").save(tmp_path / "lone" / "hybrid.gguf"), None, spec_type="draft-mtp")
    with pytest.raises(ModelError, match="is only an MTP layer; name it with -md"):
        rig.load(alone)
    with pytest.raises(ModelError, match="hidden size is 128, but the target's is 64"):
        rig.load(hybrid, alone)
    with pytest.raises(ModelError, match="no features for the architecture llama"):
        rig.load("llama", alone)
    with pytest.raises(ModelError, match="has no MTP layer that llama"):
        trunk = replace(with_mtp(), tensors=target("narrow hybrid").tensors).save(tmp_path / "trunk.gguf")
        rig.load(trunk, trunk)
    with kernels(False), pytest.raises(ModelError, match="recurrent layers would run on ggml's kernels"):
        rig.load("llama", hybrid)
    with pytest.raises(ValueError, match="kind simple has no screen"):
        rig.load("llama", hybrid, draft_screen=True)


@pytest.mark.parametrize("name", ["dense", "mtp beside"])
def test_fit_gives_the_drafters_cache(name, pair, rig):
    pair = pair(name)
    info = pair.load().info
    fit = formats.fit(info.target, info.draft, info.n_ctx, device=rig.device)
    assert (fit.fits, fit.draft.role) == (True, "drafter")
    assert fit.memory["draft cache"] == info.draft_cache_bytes > 0


def test_a_hugging_face_folder_drafts_and_is_sized_without_converting(rig, tmp_path, private_cache):
    folder = target_folder(target("llama").as_checkpoint(), tmp_path / "small")
    fit = formats.fit(rig.target_file("llama"), folder, N_CTX, device=rig.device)
    assert fit.fits and not list(private_cache.rglob("*.gguf"))
    generator = rig.load("llama", folder)
    assert fit.memory["draft cache"] == generator.info.draft_cache_bytes
    assert rig.plain().compare(generator, PROMPT, speculation="chain").stats.tokens_per_round > 6


def test_an_mtp_file_is_found_beside_its_target(pair, rig, tmp_path):
    layer, trunk = pair("mtp beside").files[1], target("narrow hybrid").save(tmp_path / "trunk.gguf")
    assert rig.load(trunk, None, spec_type="draft-mtp").info.draft == layer
    assert rig.load(trunk, None).info.draft is None


@pytest.mark.parametrize("name", ["mtp", "mtp full"])
def test_mtp_drafts_are_llama_servers(name, pair, stock, tmp_path):
    """Its log has the best candidate at each position of each draft."""
    pair, log = pair(name), tmp_path / "log"
    flags = [
        "-m",
        pair.files[0],
        "--spec-type",
        "draft-mtp",
        "--spec-draft-n-max",
        3,
        "--spec-draft-p-min",
        0,
    ]
    with llama_server(
        stock, log, *flags, "-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32"
    ) as client:
        theirs = client.post("/completion", prompt=PROMPT, n_predict=64, temperature=0, return_tokens=True)
    drafts = []
    for position, token in re.findall(rb"draft candidate +0, pos +(\d+): +(\d+)", log.read_bytes()):
        drafts += [[]] if position == b"0" else []
        drafts[-1].append(int(token))
    found = rounds(pair.load(), PROMPT, speculation="chain", draft_max=3, max_tokens=64)[:30]
    assert found[-1][0] == (PROMPT + theirs["tokens"])[: len(found[-1][0])]
    assert [chunk.draft.tokens[1:].tolist() for _, chunk in found] == drafts[:30]
