"""A conversation that comes back from a file goes on as if it had never left."""

import os
import shutil
import stat

import pytest

from pydflash.errors import BadValueError
from tests.generation.expected import assert_same_drafts, paths_of
from tests.generation.plain import DEFAULTS
from tests.generation.rig import DRAFTER_ALONE, finish, random_prompt
from tests.generation.test_pool import PAIRS, WHOLE, load
from tests.support import targets
from tests.support.tokenizer import EOS

SYSTEM = [*random_prompt(100), EOS]
CHAT = [*SYSTEM, *random_prompt(200, 1), EOS, 1, 2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.bin"


def drafts_and_cached(generator, prompt):
    chunks = list(generator.stream(prompt, **DEFAULTS | DRAFTER_ALONE, speculation="chain"))
    return [paths_of(chunk.draft) for chunk in chunks], chunks[-1].stats.cached_tokens


@pytest.mark.parametrize(
    ("name", "draft", "ours"), [(*pair, True) for pair in PAIRS] + [(*pair, False) for pair in PAIRS[3:6]]
)
def test_another_generator_goes_on_with_the_same_bits_and_drafts(name, draft, ours, rig, path):
    first = load(rig, name, draft, ours)
    text = CHAT + first.generate(CHAT, **DEFAULTS | WHOLE).tokens
    saved = first.save_conversation(text, path)
    assert (saved.tokens, saved.bytes, saved.read_tokens) == (len(text), path.stat().st_size, 0)

    second = load(rig, name, draft, ours, n_ctx=600, n_parallel=3 if ours else 1)
    assert second.restore_conversation(path) == saved
    (drafts, cached), (expected, _) = (drafts_and_cached(own, [*text, EOS, 5]) for own in (second, first))
    assert cached == len(text) - 1
    assert_same_drafts(drafts, expected, exact=rig.exact and ours)
    plain = rig.plain(name, ours=ours, slack=0 if ours else 1e-3)
    plain.compare(second, [*text, EOS, 6], **WHOLE)
    assert plain.compare(second, [*SYSTEM, *random_prompt(40, 2)], **WHOLE).stats.cached_tokens == len(SYSTEM)


def test_a_prompt_that_no_cache_has_is_read_first(rig, path):
    messages = [{"role": "system", "content": "Be brief. " * 20}]
    generator, other = rig.load(), rig.load()
    saved = generator.save_conversation(messages, path)
    assert saved.read_tokens == saved.tokens - 1 == len(generator.encode(messages)) - 1
    other.restore_conversation(path)
    assert (
        other.generate([*messages, {"role": "user", "content": "Hi"}], max_tokens=1).stats.cached_tokens > 100
    )


def test_other_requests_go_on_meanwhile_and_share_the_restored_prefix(rig, path):
    rig.load().save_conversation(CHAT, path)
    generator, prompt = rig.load(n_parallel=2, n_ctx=400), [*CHAT[:250], 7]
    request = generator.submit(prompt, **DEFAULTS | WHOLE)
    while not request.poll():
        generator.step()
    assert generator.restore_conversation(path).read_tokens == 0
    assert not request.done
    finish(generator)
    rig.plain().check(request.result(), prompt, **WHOLE)
    assert rig.plain().compare(generator, [*CHAT, 3], **WHOLE).stats.cached_tokens == len(CHAT) - 1


@pytest.mark.parametrize(
    "change",
    [
        {"cache_type_k": "q8_0"},
        {"rope_freq_base": 5000.0},
        {"draft": "dflash2"},
        {"target": "narrow llama"},
        {"flash_attn": False},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_model_or_arithmetic_reads_the_tokens_again(change, rig, path):
    rig.load().save_conversation(CHAT, path)
    generator = rig.load(**change)
    assert generator.restore_conversation(path).read_tokens == len(CHAT) - 1
    warm, cold = (generator.generate([*CHAT, 3], **DEFAULTS, cache_prompt=cached) for cached in (True, False))
    assert warm.stats.cached_tokens == len(CHAT) - 1
    assert warm.tokens == cold.tokens


def test_a_model_is_known_by_its_bytes_and_not_by_its_place(rig, path, tmp_path):
    rig.load().save_conversation(CHAT, path)
    original = rig.target_file("llama")
    assert (
        rig.load(shutil.copy2(original, tmp_path / "moved.gguf")).restore_conversation(path).read_tokens == 0
    )

    tuned = targets.tiny(seed=7).save(tmp_path / "tuned.gguf")
    shutil.copystat(original, tuned)
    assert os.path.getsize(tuned) == os.path.getsize(original)
    assert rig.load(tuned).restore_conversation(path).read_tokens == len(CHAT) - 1


def test_a_window_that_is_laid_out_otherwise_is_read_again(rig, path):
    rig.load("sliding", n_ctx=1024, n_ubatch=400).save_conversation(CHAT, path)
    generator = rig.load("sliding", n_ubatch=32)
    assert generator.restore_conversation(path).read_tokens == len(CHAT) - 1
    rig.plain("sliding").compare(generator, [*CHAT, 3], **WHOLE)


def test_a_conversation_keeps_its_salt(rig, path):
    rig.load().save_conversation(CHAT, path, cache_salt="mine")
    generator = rig.load(n_parallel=2, n_ctx=1024)
    generator.restore_conversation(path)
    found = [
        generator.generate(CHAT, max_tokens=1, cache_salt=salt).stats.cached_tokens for salt in ("", "mine")
    ]
    assert found == [0, len(CHAT) - 1]


def test_only_its_owner_can_read_the_file_and_a_failure_leaves_the_old_one(rig, path):
    resource = pytest.importorskip("resource")
    generator = rig.load()
    generator.save_conversation(SYSTEM, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old), limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            generator.save_conversation(CHAT, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]


def test_what_cannot_be_restored_is_refused_by_its_cause(rig, path, tmp_path):
    generator = rig.load()
    generator.save_conversation(CHAT, path)
    with pytest.raises(BadValueError, match="has 304 tokens, but the context of 200"):
        rig.load(n_ctx=200).restore_conversation(path)
    model = targets.tiny()
    words = model.metadata["tokenizer.ggml.tokens"] = list(model.metadata["tokenizer.ggml.tokens"])
    words[1], words[2] = words[2], words[1]
    with pytest.raises(BadValueError, match="another vocabulary"):
        rig.load(model.save(tmp_path / "other.gguf")).restore_conversation(path)

    os.mkfifo(tmp_path / "pipe")
    for other in rig.target_file("llama"), tmp_path, tmp_path / "pipe":
        with pytest.raises(BadValueError, match="is no conversation"):
            generator.restore_conversation(other)
    with pytest.raises(FileNotFoundError, match="absent"):
        generator.restore_conversation(tmp_path / "absent")
    path.write_bytes(path.read_bytes().replace(b"PYDFCONV\x01", b"PYDFCONV\x02"))
    with pytest.raises(BadValueError, match="format version 2, which needs a newer"):
        generator.restore_conversation(path)
