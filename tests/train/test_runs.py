"""Whole runs on tiny targets, of a fixed number of steps."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import pydflash
from pydflash import formats
from pydflash.cli import main
from pydflash.formats.header import read_header
from pydflash.train import loss, plan, run, train, trainer
from pydflash.train.folder import Folder
from pydflash.train.target import Target
from pydflash.train.trainer import Trainer
from tests.support import targets

SMALL = {"device": "cpu", "n_threads": 1, "n_ctx": 128, "layers": 1, "chats": 10, "quiet": True}
FLAGS = ["-dev", "cpu", "-t", "1", "-c", "128", "--layers", "1", "--chats", "10"]


@pytest.fixture(scope="module")
def trained(predictable, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    options = SMALL | {"chats": 40, "learning_rate": 0.02}
    return train(predictable, folder / "draft.gguf", steps=60, export=folder / "export", **options)


def held_out(output):
    chats = Folder(output.with_name(f"{output.name}.train")).chats()
    return run.choose_held_out([chat for chat in chats if chat.has_anchor()], 8)


def answers(target, draft, chats):
    with pydflash.Generator(target, draft, device="cpu", n_threads=1, n_ctx=256) as generator:
        options = {"temperature": 0, "speculation": "chain" if draft else "off", "lookup_max": 0}
        return [generator.generate(c.prompt, max_tokens=int(c.in_answer.sum()), **options) for c in chats]


def tokens_per_round(outputs):
    return sum(output.stats.tokens - 1 for output in outputs) / sum(output.stats.rounds for output in outputs)


def test_acceptance_rises_and_the_text_stays_the_same(predictable, trained):
    chats = held_out(trained.output)
    plain, drafted = answers(predictable, False, chats), answers(predictable, trained.output, chats)
    assert [output.tokens for output in drafted] == [output.tokens for output in plain]
    assert trained.first_tokens_per_round < 1.1 and trained.tokens_per_round > 1.5
    assert tokens_per_round(drafted) == pytest.approx(trained.tokens_per_round, rel=0.1)
    assert trained.speed.same_text and trained.speed.chain_tokens_per_round > 1.5


def test_the_exported_folder_is_the_same_drafter(predictable, trained, private_cache):
    chats, folder = held_out(trained.output), trained.output.with_name("export")
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["DFlash2DraftModel"]
    assert tokens_per_round(answers(predictable, folder, chats)) == pytest.approx(
        trained.tokens_per_round, rel=0.1
    )


def test_the_output_has_what_llama_cpp_requires(predictable, trained):
    keys = read_header(trained.output).keys
    assert len(keys["tokenizer.ggml.tokens"]) == len(read_header(predictable).keys["tokenizer.ggml.tokens"])
    assert (
        keys["dflash.selector_top_k"] * (keys["dflash.selector_top_k"] + 1) <= keys["dflash.embedding_length"]
    )


@pytest.mark.parametrize("architecture", [targets.SLIDING, targets.MOE, targets.HYBRID])
def test_other_kinds_of_target(tmp_path, architecture, training_device):
    target = targets.tiny(architecture, hidden=64, layers=2, ffn=64).save(tmp_path / "target.gguf")
    result = train(
        target, tmp_path / "draft.gguf", steps=2, **SMALL | {"device": training_device, "chats": 5}
    )
    assert result.steps == 2 and result.speed.same_text


def test_a_gpus_arithmetic_learns_too(predictable, tmp_path, monkeypatch):
    """bfloat16 under autocast, and Muon."""
    monkeypatch.setattr(Target, "dtype", torch.bfloat16)
    result = train(predictable, tmp_path / "draft.gguf", steps=12, learning_rate=0.03, **SMALL)
    assert result.tokens_per_round > result.first_tokens_per_round + 0.05


def test_the_features_are_learnt_only_with_a_small_corpus(predictable, tmp_path, monkeypatch):
    """Those for a block's first position follow from its anchor, so they are learnt soonest."""
    errors = []

    def watched(*args):
        errors.append(loss.feature_errors(*args))
        return errors[-1]

    def error_after_a_run(name):
        train(predictable, tmp_path / name, steps=60, **SMALL)
        return torch.stack(errors[-10:])[:, ::7].mean().item()

    monkeypatch.setattr(trainer, "feature_errors", watched)
    assert error_after_a_run("small.gguf") < 0.7
    monkeypatch.setattr(plan, "_WEIGHTS_A_TOKEN", 1e9)
    assert error_after_a_run("large.gguf") == pytest.approx(1, abs=0.1)


def test_a_fine_tune_that_fails_keeps_the_given_drafter(predictable, trained, tmp_path):
    options = SMALL | {"start_from": trained.output, "seed": 1}
    ruined = train(predictable, tmp_path / "ruined.gguf", steps=4, learning_rate=3, **options)
    assert ruined.tokens_per_round == ruined.first_tokens_per_round > 1.5
    assert ruined.output.read_bytes() == trained.output.read_bytes()
    with pytest.raises(ValueError, match="block_size is 4, but the drafter"):
        train(predictable, tmp_path / "other.gguf", steps=4, block_size=4, **options)


def test_a_fine_tune_learns_a_users_chats(predictable, trained, tmp_path):
    answer = {"role": "assistant", "content": "xyz" * 30}
    lines = [json.dumps({"messages": [{"role": "user", "content": f"{n}"}, answer]}) for n in range(10)]
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    options = SMALL | {"chats": None, "data": tmp_path / "chats.jsonl", "prompts": tmp_path / "prompts.txt"}
    result = train(predictable, tmp_path / "tuned.gguf", steps=2, start_from=trained.output, **options)
    assert len(Folder(tmp_path / "tuned.gguf.train").chats()) == 10 + 2 * 4
    assert result.tokens_per_round >= result.first_tokens_per_round
    assert result.output.stat().st_mode & 0o077 == 0, "as private as pytest's folder, which holds the chats"


def interrupt_after(monkeypatch, owner, name, calls):
    real, seen = getattr(owner, name), []

    def counted(*args, **options):
        seen.append(None)
        if len(seen) == calls:
            signal.raise_signal(signal.SIGINT)
        return real(*args, **options)

    monkeypatch.setattr(owner, name, counted)
    return seen


def test_ctrl_c_loses_nothing(predictable, tmp_path, monkeypatch, capsys):
    """A run that is stopped in its corpus and then in its steps ends with the weights of one that is not."""
    monkeypatch.setattr(plan, "replay_gaps", lambda *_: [2])  # Batches from before the stop come again.
    whole = train(predictable, tmp_path / "whole.gguf", steps=8, **SMALL | {"chats": 20})
    output = tmp_path / "draft.gguf"
    command = ["train", "-m", str(predictable), "-o", str(output), "--steps", "8", *FLAGS[:-1], "20"]

    interrupt_after(monkeypatch, pydflash.Generator, "submit", 36)
    assert main(command) == 130 and not output.exists()
    assert 0 < len(Folder(tmp_path / "draft.gguf.train").chats()) < 20
    steps = interrupt_after(monkeypatch, Trainer, "step", 3)
    assert main(command) == 130 and formats.fit(predictable, output, 128).fits
    capsys.readouterr()
    assert main([*command, "--json"]) == 0 and len(steps) == 8

    printed = capsys.readouterr()
    assert "resumes after step 3" in printed.err and "with the lookup alone" in printed.err
    assert json.loads(printed.out)["first_tokens_per_round"] == whole.first_tokens_per_round
    ours, theirs = (
        load_file(tmp_path / f"{name}.gguf.train/checkpoint.safetensors") for name in ("draft", "whole")
    )
    assert all(ours[name].equal(theirs[name]) for name in theirs if not name.startswith("best/"))


def test_a_timed_run_ends(predictable, tmp_path):
    result = train(predictable, tmp_path / "draft.gguf", minutes=1e-9, **SMALL | {"chats": None})
    assert result.steps == 1 and len(Folder(tmp_path / "draft.gguf.train").chats()) == 16


def test_nothing_of_the_users_is_overwritten(predictable, trained, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Hi\n")
    (link := tmp_path / "link.gguf").symlink_to(predictable)
    (other := tmp_path / "other.gguf").write_text("another drafter")
    export, new = trained.output.with_name("export"), tmp_path / "new.gguf"
    for output, options, message in [
        (link, {}, "would overwrite an input"),
        (prompts, {"prompts": prompts}, "would overwrite an input"),
        (trained.output, {"start_from": trained.output}, "would overwrite an input"),
        (other, {}, "exists already"),
        (new, {"export": export}, "exists already"),
        (new, {"export": new}, "a folder of its own"),
        (trained.output, {"seed": 1, "chats": 40}, "differs in: seed"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(predictable, output, steps=1, **SMALL | options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.gguf", "other.gguf", "prompts.txt"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"memory": 0.5}, MemoryError, "even 1 layer .* there are 512.0 MiB"),
        ({"minutes": 1}, ValueError, "minutes or steps"),
        ({"learning_rate": float("nan")}, ValueError, "learning_rate must be"),
        ({"batch_size": 64}, ValueError, "at least n_ctx"),
        ({"n_ctx": 8192}, ValueError, "the target's context is 4096"),
        ({"chats": 0}, ValueError, "nothing to train on"),
    ],
)
def test_refusals_come_before_any_work(predictable, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        train(predictable, tmp_path / "draft.gguf", steps=1, **SMALL | options)
    assert not list(tmp_path.iterdir())


def test_a_target_without_features_is_refused(tmp_path):
    target = targets.tiny(targets.FEATURELESS).save(tmp_path / "target.gguf")
    with pytest.raises(pydflash.ModelError, match="gives no features for the architecture qwen2"):
        train(target, tmp_path / "draft.gguf", steps=1, **SMALL)


def test_a_checkpoint_of_another_format_or_a_damaged_one_is_named(predictable, trained, tmp_path):
    folder = shutil.copytree(f"{trained.output}.train", tmp_path / "draft.gguf.train")
    checkpoint, options = folder / "checkpoint.safetensors", SMALL | {"chats": 40, "steps": 61}
    os.truncate(checkpoint, checkpoint.stat().st_size // 2)
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is damaged"):
        train(predictable, tmp_path / "draft.gguf", **options)
    save_file({}, checkpoint, {"pydflash": '{"format_version": 2}'})
    with pytest.raises(ValueError, match="format version 2, which needs a newer pydflash"):
        train(predictable, tmp_path / "draft.gguf", **options)


def test_a_failed_write_keeps_the_last_checkpoint(predictable, trained, tmp_path, monkeypatch):
    def write_some(tensors, file, metadata):
        file.write_bytes(b"some")
        raise SafetensorError("the disk is full")

    folder = shutil.copytree(f"{trained.output}.train", tmp_path / "draft.gguf.train")
    names, checkpoint = sorted(os.listdir(folder)), (folder / "checkpoint.safetensors").read_bytes()
    monkeypatch.setattr("pydflash.train.folder.save_file", write_some)
    with pytest.raises(OSError, match="the disk is full"):
        train(predictable, tmp_path / "draft.gguf", steps=61, **SMALL | {"chats": 40})
    assert sorted(os.listdir(folder)) == names
    assert (folder / "checkpoint.safetensors").read_bytes() == checkpoint


def test_the_command_without_its_extra_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.delattr(pydflash, "train")
    for name in [name for name in sys.modules if name.startswith("pydflash.train")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["train", "-o", "draft.gguf"]) == 1
    assert "pip install '.[train]'" in capsys.readouterr().err


@pytest.mark.slow
def test_two_processes_under_torchrun(predictable, tmp_path):
    """They write different chats, share their gradients, and resume."""
    output = tmp_path / "draft.gguf"

    def launch(steps):
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--local-addr=127.0.0.1",
        ]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "tests.train.rank", tmp_path]
        command = [
            "train",
            "-m",
            predictable,
            "-o",
            output,
            *FLAGS[:-1],
            "40",
            "--learning-rate",
            "0.02",
            "--json",
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [*torchrun, *command, "--steps", str(steps)],
            env=environment,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    launch(30)
    result, messages = launch(50)
    assert "resumes after step 30" in messages
    assert result["steps"] == 50 and result["tokens_per_round"] > 1.5 and result["speed"]["same_text"]
    numbers = [
        [chat.number for chat in Folder(tmp_path / "draft.gguf.train" / own).chats()]
        for own in ("", "rank-1")
    ]
    assert numbers == [list(range(0, 40, 2)), list(range(1, 40, 2))]
    assert np.array_equal(np.load(tmp_path / "0.npy"), np.load(tmp_path / "1.npy"))
