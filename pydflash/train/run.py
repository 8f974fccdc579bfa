"""A training run from end to end: the plan, the corpus, the steps, the output and its speed."""

import gc
import math
import os
import resource
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from pydflash import _native
from pydflash.errors import BadValueError
from pydflash.formats.files import written_whole
from pydflash.formats.resolve import StrPath
from pydflash.terminal.console import counted, size
from pydflash.train import drafter_files
from pydflash.train.batches import Batch, Chat, replayed, training_batches
from pydflash.train.console import Console
from pydflash.train.corpus import Author, Script, choose_held_out, run_scripts
from pydflash.train.drafter_files import Weights
from pydflash.train.folder import Folder, Progress
from pydflash.train.inputs import Inputs, choose_device
from pydflash.train.plan import context_length, feature_weight, make_plan
from pydflash.train.ranks import Ranks
from pydflash.train.settings import Settings
from pydflash.train.speed import Speed, measure_speed
from pydflash.train.trainer import Trainer, under
from pydflash.train.user_text import encode_entries

_STEPS_A_CHAT = 8  # that the corpus of a run of `steps` is sized for
_SAVE_SECONDS = 30


@dataclass(frozen=True)
class Result:
    output: Path
    weights: int
    steps: int
    first_tokens_per_round: float
    """Of a greedy chain on the held-out chats, before the first step."""
    tokens_per_round: float
    """Of a greedy chain on the held-out chats, with the weights in the output."""
    training_tokens_per_second: float
    peak_bytes: int
    """The most that training took of the GPU, or the most that the process has taken of the host's memory."""
    speed: Speed


def train(target: StrPath | None, output: StrPath, **options: Any) -> Result:
    """Trains a DFlash2 drafter for `target`, and writes it to the GGUF file `output`. See `Settings`.

    The corpus and a checkpoint are kept in the folder `output` + ".train", from which the same call resumes.
    After Ctrl-C it writes the best drafter so far, and then raises `KeyboardInterrupt`.
    """
    settings = Settings(**options)
    device, threads = choose_device(settings.device), torch.get_num_threads()
    torch.set_num_threads(settings.n_threads or threads)
    try:
        with closing(Ranks(device)) as ranks:
            run = _Run(Inputs(target, device, settings), Path(os.path.expanduser(output)), settings, ranks)
            with closing(run.folder):
                return run.run()
    finally:
        torch.set_num_threads(threads)


class _Run:
    def __init__(self, inputs: Inputs, output: Path, settings: Settings, ranks: Ranks) -> None:
        self.inputs, self.target, self.settings, self.ranks = inputs, inputs.target, settings, ranks
        self.output = output
        self.export = None if settings.export is None else Path(os.path.expanduser(settings.export))
        self.leads = ranks.rank == 0
        """Rank 0 alone prints, and writes the checkpoint and the outputs."""
        self.console = Console(settings.quiet or not self.leads)
        self.most_held_out = 64 if self.target.on_gpu else 8

        root = Path(f"{output}.train")
        self.folder = Folder(root if self.leads else root / f"rank-{ranks.rank}")
        if self.leads:
            inputs.check_outputs(output, self.export, self.folder)
        given = self.folder.checkpoint_shape()
        if given is None and inputs.start:
            given = drafter_files.read_shape(inputs.start, self.target)
        n_ctx = context_length(self.target, settings)
        self.plan = ranks.of_first(make_plan(self.target, settings, n_ctx, ranks.count, given))
        root.mkdir(0o700, exist_ok=True)
        self.folder.open(inputs.fingerprint(n_ctx, ranks.count), [output, *filter(None, [self.export])])
        self.least_free = self.free_at_start = self.free_bytes()

    def run(self) -> Result:
        device = _native.find_device(self.target.device)
        processes = f", in each of {self.ranks.count} processes" if self.ranks.count > 1 else ""
        self.console.say(f"device:  {device.name} ({device.description}){processes}")
        self.console.say(f"target:  {self.target.path.name}\n{self.plan.describe()}")
        with self.console.deferring_signals():
            if not self.folder.record.corpus_done:
                self.write_corpus()
        held_out, chats = self.split_corpus()
        with self.console.deferring_signals():
            trainer = Trainer(self.target, self.plan, held_out, self.ranks, self.settings.seed)
            progress, best = self.start(trainer)
            best = self.take_steps(trainer, chats, progress, best)
            # The others wait for it, since torchrun ends all ranks when one has ended by a signal.
            score = self.ranks.of_first(self.write_outputs(trainer, progress, best) if self.leads else 0)
        # The engine needs the memory. A compiled module refers to itself, so only the collector frees it.
        del trainer, best
        gc.collect()
        torch.cuda.empty_cache()

        result = None
        if self.leads:
            host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            peak = self.free_at_start - self.least_free if self.target.on_gpu else host_peak
            pace = progress.tokens / progress.seconds
            self.console.say(
                f"trained: {counted(progress.steps, 'step')}, {pace:.0f} tokens a second, peak {size(peak)}"
            )
            speed = measure_speed(self.target, self.output, held_out, self.plan.n_ctx)
            self.console.say(speed.describe())
            weights = self.plan.shape.weights
            result = Result(
                self.output, weights, progress.steps, progress.first_score, score, pace, peak, speed
            )
        result = self.ranks.of_first(result)
        assert result
        return result

    def write_corpus(self) -> None:
        settings, plan, record = self.settings, self.plan, self.folder.record
        began = time.monotonic() - record.corpus_seconds
        stored = self.folder.chats()
        done, tokens = {chat.number for chat in stored}, sum(len(chat.tokens) for chat in stored)

        def share_done() -> float:
            if settings.chats is not None:
                return len(done) * self.ranks.count / (settings.chats + len(given))
            if settings.steps:
                return tokens * _STEPS_A_CHAT / (settings.steps * plan.batch_size)
            return (time.monotonic() - began) / (plan.corpus_share * settings.seconds)

        def scripts() -> Iterator[Script]:
            """A user's whole chats and one batch of the target's are written however short the time is."""
            least = sum(isinstance(item, Chat) for item in given) + max(plan.slots, 16) * self.ranks.count
            for number, script in enumerate(author.scripts(given, settings.chats)):
                if number % self.ranks.count == self.ranks.rank and number not in done:
                    if number >= least and settings.chats is None and share_done() >= 1:
                        return
                    yield script(number)

        def save(unsaved: list[Chat]) -> None:
            self.folder.add_chats(unsaved)
            record.corpus_seconds = time.monotonic() - began
            self.folder.save_record()
            unsaved.clear()

        with ExitStack() as stack:
            generators = [
                stack.enter_context(self.target.generator(plan.n_ctx, plan.slots))
                for _ in range(plan.generators)
            ]
            show = stack.enter_context(self.console.bar("corpus"))
            given = encode_entries(self.inputs.entries, generators[0].tokenizer, plan.n_ctx)
            author = Author(
                generators[0], plan.n_ctx, settings.seed, 2 * self.most_held_out * self.ranks.count
            )
            unsaved: list[Chat] = []
            show(share_done(), "")
            chats = stack.enter_context(closing(run_scripts(generators, scripts(), self.console.interrupted)))
            for chat in chats:
                done.add(chat.number)
                tokens += len(chat.tokens)
                unsaved.append(chat)
                show(share_done(), f"{len(done):,} chats, {tokens:,} tokens")
                if time.monotonic() - began > record.corpus_seconds + _SAVE_SECONDS:
                    save(unsaved)
        self.folder.add_chats(unsaved)
        record.corpus_done = not self.console.interrupted()
        save([])
        if not record.corpus_done:
            self.console.say(
                f"stopped with {counted(len(done), 'chat')} and no drafter yet; the same command resumes"
            )

    def split_corpus(self) -> tuple[list[Chat], list[Chat]]:
        """The held-out chats, which all ranks share, and this rank's others. No prompt is among both."""
        corpus = [chat for chat in self.folder.chats() if chat.has_anchor()]
        held_out = self.ranks.of_first(choose_held_out(corpus, self.most_held_out))
        prompts = {chat.prompt.tobytes() for chat in held_out}
        chats = [chat for chat in corpus if chat.prompt.tobytes() not in prompts]
        if not chats:
            self.folder.drop_corpus()
            raise BadValueError(
                f"the corpus has {counted(len(corpus), 'chat')} with an answer, but each process needs "
                "at least two that have different prompts"
            )
        tokens = sum(len(chat.tokens) for chat in chats)
        self.console.say(
            f"corpus:  {counted(len(chats), 'chat')} with {tokens:,} tokens, and {len(held_out)} held out; "
            f"written in {self.folder.record.corpus_seconds:.0f} s"
        )
        return held_out, chats

    def start(self, trainer: Trainer) -> tuple[Progress, Weights]:
        """Loads the checkpoint or the given drafter, if there is one. Gives the best weights so far too."""
        if checkpoint := self.ranks.of_first(self.folder.load_checkpoint()):
            progress, tensors = checkpoint
            trainer.load_state(tensors)
            self.console.say(f"resumes after step {progress.steps}, from {self.folder.path}")
            return progress, under(tensors, "best/")
        if self.inputs.start:
            trainer.model.load_weights(drafter_files.read_weights(self.inputs.start, self.plan.shape))
        score = trainer.tokens_per_round()
        self.console.say(f"step 0: {score:.3f} held-out tokens a round")
        return Progress(score, score), trainer.model.weights()

    def take_steps(self, trainer: Trainer, chats: list[Chat], progress: Progress, best: Weights) -> Weights:
        """Gives the weights that were best on the held-out chats."""
        settings, plan = self.settings, self.plan
        seconds = max(settings.seconds - self.folder.record.corpus_seconds, settings.seconds / 4)
        packed = training_batches(chats, plan.batch_size, [settings.seed, self.ranks.rank])
        batches = (Batch(own, plan.batch_size, number) for number, own in enumerate(packed))
        steps = islice(replayed(batches, plan.replay_gaps), progress.steps, None)
        corpus_tokens = self.ranks.of_first(sum(len(chat.tokens) for chat in chats)) * self.ranks.count
        weight = feature_weight(plan.shape, corpus_tokens, settings)
        warm_up = min(100 if self.target.on_gpu else 10, (settings.steps or math.inf) / 10)
        began = time.monotonic() - progress.seconds
        next_check, score = progress.seconds + _SAVE_SECONDS, progress.best_score

        def share_done() -> float:
            return progress.steps / settings.steps if settings.steps else progress.seconds / seconds

        def check_due() -> bool:
            if settings.steps:
                return progress.steps % min(math.ceil(settings.steps / 4), 500) == 0
            return progress.seconds > next_check

        (done,) = self.ranks.largest(share_done())
        with self.console.bar("training") as show:
            for batch, upcoming in steps if done < 1 else ():
                # The rate rises over the first steps, and falls over the last 70% of the run.
                rate = plan.learning_rate * min((progress.steps + 1) / warm_up, 1, (1 - done) / 0.7)
                trainer.step(batch, upcoming, progress.steps, rate, weight)
                progress.steps += 1
                progress.tokens += sum(len(chat.tokens) for chat in batch.chats) * self.ranks.count
                progress.seconds = time.monotonic() - began
                done, stop = self.ranks.largest(share_done(), self.console.interrupted())

                if self.leads and (stop or done >= 1 or check_due()):
                    score, best = self.check_and_save(trainer, progress, best)
                    spent = time.monotonic() - began - progress.seconds
                    next_check = progress.seconds + max(_SAVE_SECONDS, 50 * spent)
                show(done, f"step {progress.steps}, {score:.2f} held-out tokens a round")
                if stop:
                    self.console.interrupt()
                if stop or done >= 1:
                    break
        return best

    def check_and_save(self, trainer: Trainer, progress: Progress, best: Weights) -> tuple[float, Weights]:
        if not trainer.is_finite():
            raise RuntimeError(
                f"the weights are no longer finite after step {progress.steps}; "
                "run again with a lower learning rate, which resumes from the last checkpoint"
            )
        score = trainer.tokens_per_round()
        self.least_free = min(self.least_free, self.free_bytes())
        if score >= progress.best_score:
            progress.best_score, best = score, trainer.model.weights()
        tensors = trainer.state() | {f"best/{name}": value for name, value in best.items()}
        self.folder.save_checkpoint(self.plan.shape, progress, tensors)
        self.console.say(
            f"step {progress.steps}: {score:.3f} held-out tokens a round, after {progress.seconds:.0f} s"
        )
        return score, best

    def write_outputs(self, trainer: Trainer, progress: Progress, best: Weights) -> float:
        """Gives the held-out score of the file's own weights, which have been rounded to its type."""
        shape, start, private = self.plan.shape, self.inputs.start, self.inputs.private
        with written_whole(self.output, private=private) as file:
            drafter_files.write_gguf(shape, best, self.target, file, self.settings.type, private)
            trainer.model.load_weights(drafter_files.read_weights(file, shape))
            score: float = trainer.tokens_per_round()
            if start and score <= progress.first_score:
                self.console.say(
                    "training did not improve on the given drafter, so the output has its weights"
                )
                drafter_files.copy_gguf(start, self.target, file, private)
                score, best = progress.first_score, drafter_files.read_weights(start, shape)
        self.console.say(
            f"wrote {self.output} ({size(self.output.stat().st_size)}): {score:.3f} held-out tokens a round"
        )
        if self.export:
            drafter_files.write_folder(shape, best, self.export, private)
            self.console.say(f"wrote {self.export}")
        if self.console.interrupted():
            self.console.say("stopped early; the same command resumes")
        return score

    def free_bytes(self) -> int:
        return _native.find_device(self.target.device).free_and_total_memory()[0]
