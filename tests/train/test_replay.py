"""Batches that serve several steps."""

from itertools import count, islice

import pytest

from pydflash.train import plan, train
from pydflash.train.batches import replayed
from pydflash.train.target import Teacher
from pydflash.train.trainer import Trainer
from tests.train.test_runs import SMALL


@pytest.mark.parametrize(
    ("gaps", "batches", "upcoming"),
    [
        ([], (0, 1, 2), (1, 2, 3)),
        ([2], (0, 1, 2, 0, 3, 1, 4, 2), (1, 2, 3, 3, 4, 4, 5, 5)),
        ([1, 2], (0, 1, 0, 2, 1, 0, 3, 2, 1), (1, 2, 2, 3, 3, 3, 4, 4, 4)),
    ],
)
def test_a_batch_comes_again_after_each_gap_and_the_next_new_one_is_known(gaps, batches, upcoming):
    assert list(islice(replayed(count(), gaps), len(batches))) == list(zip(batches, upcoming, strict=True))


def test_the_target_reads_a_batch_once_and_all_its_steps_get_its_own_features(
    predictable, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, "replay_gaps", lambda *_: [1, 2])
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
    train(predictable, tmp_path / "draft.gguf", steps=12, **SMALL)
    assert steps == [0, 1, 0, 2, 1, 0, 3, 2, 1, 4, 3, 2]
