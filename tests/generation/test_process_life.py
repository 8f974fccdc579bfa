"""Forks, exits, interrupts, garbage collection, and model files that change while they are loaded."""

import gc
import itertools
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import pydflash
from pydflash import ModelError, formats
from pydflash.heads.backbone import Backbone
from tests.formats.dialects import save_split
from tests.support import drafters, targets

pytestmark = pytest.mark.filterwarnings("ignore:the drafter is almost never right")

GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}

PRELUDE = """
import os, signal, sys, threading, time, traceback, warnings
import numpy as np
import pydflash

warnings.simplefilter("ignore")
target, draft = sys.argv[1:3]
ones = np.ones((512, 64), np.float32)

def load(draft=draft, device="cpu"):
    return pydflash.Generator(target, draft, device=device, n_threads=2, n_ctx=256)

def text(generator):
    return generator.generate("abc", max_tokens=6, temperature=0, speculation="chain").tokens

def sharded(exchange):
    chain = pydflash.MarkovChain(ones, ones, device="cpu", shard=pydflash.Shard(0, 512, exchange))
    return lambda: chain.run(np.zeros((1, 2, 512), np.float32), [0])

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            print(work(), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        sys.exit()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, f"the child ended with {status}"

def forever(work):
    def loop():
        while True:
            work()
            begun.set()
    begun = threading.Event()
    threading.Thread(target=loop, daemon=True).start()
    return begun
"""


@pytest.fixture
def pair(tmp_path, private_cache):
    draft = formats.convert(drafters.dflash2().save(tmp_path / "draft"), tmp_path / "draft.gguf", type="f32")
    return targets.tiny().save(tmp_path / "target.gguf"), draft


def load(*models):
    return pydflash.Generator(*models, device="cpu", n_threads=1, n_ctx=256)


def printed(script, *arguments):
    """The lines that a script prints in a process of its own, which must end quietly."""
    command = [sys.executable, "-X", "faulthandler", "-c", PRELUDE + script, *arguments]
    environment = os.environ | {"GGML_NO_BACKTRACE": "1"}  # else a debugger may hide an abort
    child = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert (child.returncode, child.stderr) == (0, ""), child.stdout + child.stderr
    return child.stdout.splitlines()


def test_a_forked_child_computes_what_its_parent_does(pair):
    script = """
generator = load()
def work():
    return text(generator), text(load()), pydflash.quantize(ones, "q8_0").data.sum()
print(work(), flush=True)
in_child(work)
print(work())
"""
    before, child, after = printed(script, *pair)
    assert before == child == after


def test_what_another_thread_was_using_at_a_fork_raises_in_the_child(pair):
    script = """
inside = threading.Barrier(3)
def stall(*_):
    inside.wait()
    time.sleep(1000)
generator, run_head = load(stall), sharded(stall)
forever(lambda: text(generator))
forever(run_head)
inside.wait()
in_child(lambda: text(generator))
in_child(run_head)
"""
    generator, head = printed(script, *pair)
    assert "when the process forked" in generator and "when the process forked" in head


def test_a_forked_child_is_refused_the_gpu(pair, gpu):
    script = """
generator = load(device="cuda")
head = pydflash.MarkovChain(ones, ones, device="cuda")
text(generator)
in_child(lambda: text(generator))
in_child(lambda: head.run(np.zeros((1, 2, 512), np.float32), [0]))
in_child(lambda: load(device="auto"))
in_child(lambda: len(text(load())))
"""
    *refusals, on_cpu = printed(script, *pair)
    assert ["cannot be used after a fork" in line for line in refusals] == [True] * 3
    assert int(on_cpu) > 0


def test_python_exits_quietly_while_daemon_threads_work(pair):
    script = """
def spin(*_):
    while True:
        spinning.set()
spinning, generator, scripted, stuck = threading.Event(), load(), load(lambda *_: [1]), load(spin)
forever(lambda: text(stuck))
jobs = [
    lambda: text(generator),
    lambda: text(scripted),
    lambda: generator.tokenize("word " * 2000),
    lambda: pydflash.quantize(ones, "q4_0"),
    sharded(lambda *_: None),
]
for begun in [spinning, *map(forever, jobs)]:
    begun.wait()

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)  # so that each thread asks for the GIL during the exit
sys.modules["lingering"] = SlowToGo()
print("done")
"""
    assert printed(script, *pair) == ["done"]


def interrupted_at(moment, work):
    """Raises KeyboardInterrupt in `work` at one of the moments when Python runs signal handlers: as a
    function starts, and as a C function returns. False if `work` ends first."""
    moments = itertools.count()

    def strike(frame, event, _):
        if (
            event in ("call", "c_return")
            and frame.f_globals["__name__"] != __name__
            and next(moments) == moment
        ):
            raise KeyboardInterrupt

    sys.setprofile(strike)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_at_any_moment_leaves_the_generator_to_other_threads(pair):
    generator, options = load(pair[0], False), GREEDY | {"max_tokens": 2, "seed": 0}
    expected = generator.generate("abc", **options).tokens

    def other_thread():
        found.append(generator.generate("abc", **options).tokens)
        found.append(generator.step())

    for moment in itertools.count():
        if not interrupted_at(moment, lambda: generator.generate("abc", **options)):
            break
        found, thread = [], threading.Thread(target=other_thread, daemon=True)
        thread.start()
        thread.join(60)
        assert found == [expected, False], f"after an interrupt at moment {moment}"
    assert moment > 50


@pytest.mark.parametrize("fails", [False, True])
def test_a_generator_whose_draft_function_refers_to_it_is_freed(pair, fails):
    class Owner:
        def draft(self, tokens, budget):
            return [1 // (not fails)]

    owner = Owner()
    owner.generator = load(pair[0], owner.draft)
    gc.collect()
    try:
        drafted = owner.generator.generate("abc", **GREEDY, speculation="chain").stats.drafted_tokens
    except ZeroDivisionError:
        drafted = 0
    assert (drafted == 0) == fails
    alive = weakref.ref(owner.generator)
    del owner
    gc.collect()
    assert alive() is None


def test_a_head_whose_exchange_refers_to_it_is_freed():
    class Owner:
        calls = 0

        def exchange(self, *_):
            self.calls += 1

    owner, table = Owner(), np.ones((32, 8), np.float32)
    owner.head = pydflash.MarkovChain(table, table, device="cpu", shard=pydflash.Shard(0, 32, owner.exchange))
    gc.collect()
    owner.head.run(np.zeros((1, 2, 32), np.float32), [0])
    assert owner.calls
    alive = weakref.ref(owner.head)
    del owner
    gc.collect()
    assert alive() is None


def overwrite(path):
    """In place, and at the same size."""
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(path.stat().st_size // 2))


@pytest.mark.parametrize(
    "change", [overwrite, lambda path: os.truncate(path, 0)], ids=["written", "truncated"]
)
@pytest.mark.parametrize("which", ["target", "draft", "last part"])
def test_a_loaded_file_that_changes_is_named(pair, which, change, tmp_path):
    parts = save_split(targets.tiny(), tmp_path / "split.gguf")
    changed = {"target": pair[0], "draft": pair[1], "last part": parts[-1]}[which]
    generator = load(parts[0] if which == "last part" else pair[0], pair[1])
    generator.generate("abc", **GREEDY)
    change(changed)
    for _ in range(2):
        with pytest.raises(ModelError, match=f"{changed.name} has been written to"):
            generator.generate("abc", **GREEDY)


def test_a_file_that_is_truncated_inside_a_round(pair):
    script = """
def truncate(*_):
    os.truncate(target, 0)
    return [1, 2]
try:
    text(load(truncate))
except pydflash.ModelError as error:
    print(error)
"""
    [line] = printed(script, *pair)
    assert "target.gguf has been written to" in line


def test_a_bus_error_of_anothers_still_ends_the_process(pair, tmp_path):
    script = "generator = load()\nother = np.memmap(sys.argv[3], mode='w+', shape=8192)\n"
    script += "os.truncate(sys.argv[3], 0)\nprint(other[5000])"
    command = [sys.executable, "-c", PRELUDE + script, *pair, tmp_path / "other"]
    assert subprocess.run(command, timeout=120, cwd=tmp_path).returncode == -7


def test_files_may_be_replaced_by_renaming_or_deleted(pair, tmp_path):
    generator = load(*pair)
    expected = generator.generate("abc", **GREEDY).tokens
    targets.tiny(seed=1).save(tmp_path / "new.gguf").replace(pair[0])
    pair[1].unlink()
    assert generator.generate("abc", **GREEDY, cache_prompt=False).tokens == expected


def test_heads_that_were_loaded_need_their_files_no_longer(pair, tmp_path):
    file = formats.convert(drafters.arctic().save(tmp_path / "arctic"), tmp_path / "arctic.gguf", type="f32")
    selector = pydflash.Selector.load(*pair, device="cpu")
    arctic = pydflash.ArcticSpeculator.load(file, device="cpu")
    hidden = np.random.default_rng(0).standard_normal((8, selector.hidden_size), np.float32)

    def drafts():
        return selector.score_candidates(hidden, 1).logprobs, arctic.propose(hidden, [1] * 8, n=3)

    expected = drafts()
    for path in *pair, file:
        path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_equal(drafts(), expected)


def test_a_backbone_names_its_changed_file(pair):
    backbone = Backbone(pair[1], targets.tiny().embedding, device="cpu")
    backbone.block(1)
    overwrite(pair[1])
    with pytest.raises(ModelError, match=r"draft\.gguf has been written to"):
        backbone.block(1)
