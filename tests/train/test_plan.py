"""The sizes that training chooses. Large targets are only their sizes here."""

from types import SimpleNamespace

import pytest

from pydflash.train import Settings, plan

GIB = 1 << 30


def shape_for(hidden, layers, vocab, minutes):
    sizes = SimpleNamespace(hidden_size=hidden, layers=layers, vocab_size=vocab, embedding_scale=1.0)
    return plan.new_shape(sizes, 0, True, Settings(minutes=minutes), 1024, 1)


def test_the_default_targets_drafter_has_at_most_25m_weights():
    assert 20e6 < shape_for(576, 30, 49152, 15).weights <= 25e6


def test_more_time_gives_more_layers():
    assert [shape_for(2048, 24, 49152, minutes).layers for minutes in (5, 20, 600)] == [2, 3, 5]


def test_replay_takes_half_of_the_spare_memory_and_none_if_there_is_little():
    gaps = [plan.replay_gaps(gib * GIB, GIB // 4, True, False) for gib in (3, 4, 20, 200)]
    assert gaps == [[], [16], [48], [256]]


def test_a_wide_targets_batches_come_a_third_time_only_at_good_gaps():
    gaps = [plan.replay_gaps(gib * GIB, GIB // 4, True, True) for gib in (3, 71, 72, 200)]
    assert gaps == [[], [150], [76, 152], [128, 256]]


def test_only_a_new_drafter_with_a_small_corpus_learns_the_features():
    shape, new, given = shape_for(2048, 24, 49152, 20), Settings(), Settings(start_from="draft.gguf")
    cases = [(12_000_000, new), (60_000_000, new), (12_000_000, given)]
    assert [plan.feature_weight(shape, *case) for case in cases] == [2.5, 0, 0]


def test_steps_shrink_to_leave_room_for_replay():
    shape = shape_for(2048, 24, 49152, 20)
    _, batch, needed = plan.fit(shape, False, None, 1024, 0, 78 * GIB, True, 2)
    assert plan.fit(shape, False, None, 1024, 0, needed, True, 2)[1] == batch // 2
    assert plan.fit(shape, False, batch, 1024, 0, needed, True, 2)[1] == batch


def test_less_memory_gives_smaller_steps_then_fewer_layers_then_a_refusal():
    def fitted(gib):
        shape, batch, needed = plan.fit(
            shape_for(4096, 36, 151936, 600), False, None, 1024, 7 * GIB, gib * GIB, True, 2
        )
        assert needed <= gib * GIB
        return shape.layers, batch

    assert fitted(78) == (5, 8192)
    assert fitted(40)[0] == 5 and fitted(40)[1] < 4096
    assert 2 <= fitted(23)[0] < 5
    with pytest.raises(
        MemoryError, match=r"even 1 layer .* there are 12.0 GiB: target 7.0 GiB, token tables"
    ):
        fitted(12)
