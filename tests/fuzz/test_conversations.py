"""A saved conversation that is damaged is refused, and one that is forged does no harm."""

from random import Random

import pytest

from pydflash.errors import BadValueError
from tests.generation.conftest import _rigs, rig  # noqa: F401  They are fixtures.
from tests.generation.plain import DEFAULTS
from tests.generation.rig import random_prompt
from tests.generation.test_pool import PAIRS, load
from tests.support.conversation_files import Parts
from tests.support.tokenizer import EOS

PROMPT = [*random_prompt(100), EOS, *random_prompt(200, 1), EOS, 1, 2]


def damaged(random, data):
    place = random.choice([random.randrange(24), random.randrange(2000), random.randrange(len(data))])
    return random.choice(
        [
            data[:place],
            data[:place] + bytes([data[place] ^ 1 << random.randrange(8)]) + data[place + 1 :],
            data[:place] + random.randbytes(random.randint(1, 9)) + data[place:],
            data[:place] + data[place + random.randint(1, 9) :],
        ]
    )


def forged(random, data):
    """Its checksums are right."""
    parts = Parts.of(data)
    for _ in range(random.randint(1, 3)):
        number, blob = random.randrange(len(parts.numbers)), random.randrange(len(parts.blobs))
        match random.randrange(6):
            case 0 | 1:
                parts.numbers[number] += random.choice([-256, -16, -1, 1, 16, 256]) * (
                    abs(parts.numbers[number]) < 1e6
                )
            case 2:
                parts.numbers[number] = random.choice([-(2**31), -1, 0, 1, len(PROMPT), 2**31 - 1])
            case 3:
                parts.blobs[blob] = random.choice([b"", parts.blobs[blob][:-4], random.choice(parts.blobs)])
            case 4:
                parts.numbers.insert(number, random.randrange(400))
            case 5:
                place = random.randrange(len(parts.start))
                parts.start = parts.start[:place] + random.randbytes(1) + parts.start[place + 1 :]
    return parts.file()


@pytest.mark.parametrize("cases", [12, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("seed", "pair"), list(enumerate(PAIRS)))
def test_files_that_are_not_as_they_were_written(seed, pair, cases, rig, tmp_path):  # noqa: F811
    generator, path, random = load(rig, *pair, n_ctx=400), tmp_path / "chat", Random(seed)
    generator.save_conversation(PROMPT, path)
    sound, used = path.read_bytes(), 0
    assert Parts.of(sound).file() == sound
    for _ in range(cases):
        path.write_bytes(damaged(random, sound))
        with pytest.raises(BadValueError, match=r"^chat: "):
            generator.restore_conversation(path)

        generator.generate([5, 6], max_tokens=1)
        path.write_bytes(forged(random, sound))
        try:
            generator.restore_conversation(path)
        except BadValueError:
            continue
        used += 1
        prompt = [*PROMPT[: random.choice([len(PROMPT), 295, 101])], 3]
        assert generator.generate(prompt, **DEFAULTS | {"max_tokens": 4}, speculation="chain").tokens
    assert used
    rig.plain(pair[0]).compare(generator, PROMPT, cache_prompt=False)
