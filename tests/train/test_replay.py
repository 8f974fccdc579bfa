"""Batches that serve two steps."""

from itertools import count, islice

import pytest

from pydflash.train import plan, train
from pydflash.train.batches import replayed
from pydflash.train.target import Teacher
from pydflash.train.trainer import Trainer
from tests.train.test_runs import SMALL


@pytest.mark.parametrize(
    ("gap", "batches", "upcoming"),
    [(2, (0, 1, 2, 0, 3, 1, 4, 2), (1, 2, 3, 3, 4, 4, 5, 5)), (0, (0, 1, 2), (1, 2, 3))],
)
def test_a_batch_comes_again_after_the_gap_and_the_next_new_one_is_known(gap, batches, upcoming):
    assert list(islice(replayed(count(), gap), len(batches))) == list(zip(batches, upcoming, strict=True))


def test_the_target_reads_a_batch_once_and_both_steps_get_its_own_features(
    predictable, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, "replay_gap", lambda *_: 2)
    reads, steps = [], []
    read, hidden = Teacher.read, Trainer._hidden

    def watched_read(teacher, batch):
        reads.append((batch, read(teacher, batch)))
        return reads[-1][1]

    def watched_hidden(trainer, batch, features, anchors):
        if batch not in trainer._held_out:
            ((own, _),) = [result for other, result in reads if other is batch]
            assert features.equal(own)
            steps.append(batch.number)
        return hidden(trainer, batch, features, anchors)

    monkeypatch.setattr(Teacher, "read", watched_read)
    monkeypatch.setattr(Trainer, "_hidden", watched_hidden)
    train(predictable, tmp_path / "draft.gguf", steps=10, **SMALL)
    assert steps == [0, 1, 2, 0, 3, 1, 4, 2, 5, 3]
