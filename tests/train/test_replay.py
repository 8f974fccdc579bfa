"""Batches that serve two steps."""

import weakref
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


def test_the_target_reads_a_batch_once_and_its_features_go_after_the_last_use(
    predictable, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, "replay_gap", lambda *_: 2)
    seen, alive, reads = [], [], []
    read, hidden = Teacher.read, Trainer._hidden

    def counted_read(teacher, batch):
        reads.append(weakref.ref(batch))
        return read(teacher, batch)

    def watched_hidden(trainer, batch, features, anchors):
        if batch not in trainer._held_out:
            assert sum(earlier() is batch for earlier in reads) == 1
            seen.append(weakref.ref(features))
            alive.append(len({id(each()) for each in seen if each() is not None}))
        return hidden(trainer, batch, features, anchors)

    monkeypatch.setattr(Teacher, "read", counted_read)
    monkeypatch.setattr(Trainer, "_hidden", watched_hidden)
    train(predictable, tmp_path / "draft.gguf", steps=12, **SMALL)
    assert alive == [1, 2] + [3] * 10
