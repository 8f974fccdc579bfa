"""An MTP layer in the target's own file drafts unasked, where it can."""

import io
import sys
from dataclasses import replace

import pytest

from pydflash import DraftWarning, formats
from pydflash.cli import main
from tests.formats.dialects import save_split
from tests.generation.rig import DRAFTER_ALONE, random_prompt, target
from tests.server import servers
from tests.support import scripted, targets
from tests.support.hooks import kernels, ticking_clock

PROMPT = random_prompt(20)
TRUNK = "narrow hybrid"


@pytest.fixture(scope="module")
def model():
    return targets.with_mtp_layer(target(TRUNK))


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    return model.save(tmp_path_factory.mktemp("mtp") / "whole.gguf")


@pytest.mark.parametrize("split", [False, True])
def test_it_drafts_by_default_and_leaves_the_text(split, model, file, rig, tmp_path):
    file = save_split(model, tmp_path / "split.gguf")[0] if split else file
    generator = rig.load(file, None)
    assert (generator.info.draft_sources, generator.info.draft) == (("mtp", "lookup"), file)
    with ticking_clock():
        stats = rig.plain(TRUNK).compare(generator, PROMPT, max_tokens=60, **DRAFTER_ALONE).stats
    assert stats.sources["mtp"].accepted_tokens


@pytest.mark.parametrize(
    ("draft", "spec_type", "sources"),
    [
        (None, "lookup", ("lookup",)),
        (None, "none", ()),
        (False, None, ()),
        ("dflash2", None, ("dflash2", "lookup")),
        (scripted.Chain(), None, ("function",)),
    ],
)
def test_any_other_choice_turns_it_off(draft, spec_type, sources, file, rig, recwarn):
    assert rig.load(file, draft, spec_type=spec_type).info.draft_sources == sources
    assert not recwarn


def test_fit_counts_its_cache(file, rig):
    info = rig.load(file, None).info
    memory = formats.fit(file, n_ctx=info.n_ctx, device=rig.device).memory
    assert memory["draft cache"] == info.draft_cache_bytes > 0
    assert "draft cache" not in formats.fit(file, False, device=rig.device).memory


def test_a_file_that_keeps_only_the_key_loads_without_a_warning(model, rig, tmp_path, recwarn):
    file = replace(model, tensors=target(TRUNK).tensors).save(tmp_path / "trunk.gguf")
    assert rig.load(file, None).info.draft_sources == ("lookup",)
    assert not recwarn


def test_a_layer_that_cannot_draft_is_passed_over_with_its_reason(model, file, rig, tmp_path):
    def check(file, reason, **options):
        with pytest.warns(DraftWarning, match=f"MTP layer is not used: .*{reason}"):
            generator = rig.load(file, None, **options)
        assert (generator.info.draft, generator.info.draft_sources) == (None, ("lookup",))
        rig.plain(TRUNK, ours=generator.info.exact).compare(generator, PROMPT)

    double = targets.with_mtp_layer(model)  # on which llama.cpp aborts
    double.metadata[f"{targets.HYBRID}.nextn_predict_layers"] = 2
    check(double.save(tmp_path / "double.gguf"), "only supports a single MTP block")
    with kernels(False):
        check(file, "no draft can be verified", n_ubatch=2)


def test_it_stays_out_of_a_full_gpu(file, gpu, rig):
    with pytest.warns(DraftWarning, match="does not fit in memory"):
        generator = rig.load(file, None, device=gpu, n_gpu_layers=-1, fit_target=[1 << 20])
    assert generator.info.draft is None


def test_the_command_and_the_server_use_it(file, capfd, private_cache, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    line = "drafter: whole.gguf (mtp, "
    assert main(["-m", str(file), "-dev", "none", "-t", "1", "-p", "hello", "-n", "2", "-no-cnv"]) == 0
    assert line in capfd.readouterr().err
    pytest.importorskip("fastapi")
    with servers.process("-m", file) as server:
        assert line in server.log()
        assert server.post("/completion", prompt="a", n_predict=9, speculation="chain")["timings"]["draft_n"]
