"""The one thread that drives the generator, and the tickets through which the event loop talks to it."""

import asyncio
import itertools
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Literal, NamedTuple

from pydflash import _native
from pydflash.errors import ModelError
from pydflash.generation import Chunk, Generator, Options, Output, PromptProgress, Request, Stats
from pydflash.server.errors import ApiError
from pydflash.server.metrics import Metrics, Outcome
from pydflash.server.slot_texts import SlotText, SlotTexts

_MAX_BATCH = 16
_MANY_REQUESTS = 8  # Forwarding their chunks takes longer than handing that to another thread.


class Job(NamedTuple):
    """One text to generate. An HTTP request has one for each prompt and choice."""

    prompt: list[int]
    options: Options
    native: _native.Request | None = None
    """In place of those two, for a job that saves or restores a conversation."""
    label: int = 0
    replaces: int | None = None
    """These two are the generator's, which the ticket fills in."""


class Update(NamedTuple):
    job: int
    new: Chunk | Output
    """A round's chunk, or for a ticket that does not stream, everything."""
    output: Output | None
    """Set in the job's last update."""


class Progress(NamedTuple):
    """More of a job's prompt has been read."""

    job: int
    prompt: PromptProgress


Delivery = Literal["whole", "chunks", "progress and chunks"]


class Task(NamedTuple):
    """A job that has, or has had, a slot."""

    id: int
    client: str | None
    options: Options
    prompt: PromptProgress
    tokens: int
    has_new_line: bool
    running: bool


class Ticket:
    """An HTTP request's places in the queue. It belongs to the event loop, and must be closed."""

    def __init__(self, worker: "Worker", client: str | None) -> None:
        self._worker = worker
        self.client = client
        """Stands for the API key, if the server has keys."""
        self.salt_prefix = "" if client is None else f"{client}:"
        # These three are for the log. The worker's thread writes the first.
        self.stats: dict[int, Stats] = {}
        self.finish_reasons: set[str] = set()
        self.error_status: int | None = None
        self.native_request: Request | None = None
        """Of a job that has `native`. The worker's thread sets it."""
        self.written: dict[int, list[int]] = {}
        """The tokens so far of each job that has begun. The worker's thread writes them."""
        self.slots: dict[int, int] = {}
        """The slot that each job's text has taken, once it has ended."""
        self._named_slot = -1
        self._slot: asyncio.Lock | None = None
        self._jobs: list[Job] = []
        self._places = self._unfinished = 0
        self._loop = asyncio.get_running_loop()
        self._inbox = asyncio.Queue[Update | Progress | ApiError | None]()
        worker.tickets.add(self)

    def reserve(self, places: int) -> None:
        worker = self._worker
        if places > worker.capacity:
            raise ApiError(
                400, f"the request asks for {places} replies, but at most {worker.capacity} fit the queue"
            )
        if worker.reserved + places > worker.capacity:
            raise ApiError(429, "the queue is full; try again later", code="queue_full")
        worker.reserved += places
        self._places += places

    async def hold_slot(self, slot: int) -> None:
        """A client's requests that name one slot take turns, so that each finds the cache of the last."""
        lock, waiting = self._worker.named_slots[self.client, slot], self._places
        self._worker.held_back += waiting
        try:
            await lock.acquire()
        finally:
            self._worker.held_back -= waiting
        self._named_slot, self._slot = slot, lock

    async def start(self, jobs: Sequence[Job], delivery: Delivery, slot: int = -1) -> None:
        """Returns once the generator has accepted all the jobs."""
        if slot >= 0:
            await self.hold_slot(slot)
        texts, named = self._worker.slot_texts, self._named_slot
        replaces = texts.newest_label(self.client, named) if named >= 0 else None
        self._jobs = [
            self._salted(job)._replace(label=job.label or texts.new_label(), replaces=replaces)
            for job in jobs
        ]
        self._unfinished = len(jobs)
        self._worker.admit(self, self._jobs, delivery)
        await self._next()

    async def updates(self, patience: float | None = None) -> AsyncIterator[list[Update | Progress]]:
        """Each list is what has come since the last, so that a reader who lags catches up.

        An empty one says that nothing has come for `patience` seconds.
        """
        batch: list[Update | Progress] = []
        while self._unfinished:
            try:
                async with asyncio.timeout(patience):
                    update = await self._next()
            except TimeoutError:
                yield []
                continue
            except ApiError:
                if batch:
                    yield batch
                raise
            assert update is not None
            batch.append(update)
            if isinstance(update, Update) and update.output:
                self._unfinished -= 1
                self.finish_reasons.add(update.output.finish_reason)
            if self._inbox.empty() or len(batch) == _MAX_BATCH:
                yield batch
                batch = []
                if not self._inbox.empty():
                    await asyncio.sleep(0)  # so that a backlog does not hold the other clients up

    def close(self) -> None:
        """What a job had written when its client hung up stays its slot's text."""
        self._worker.tickets.discard(self)
        for number, tokens in list(self.written.items()) if self._places else ():
            if number not in self.slots and self._jobs[number].native is None:
                self._remember(number, tokens)
        self._release(self._places)
        if self._unfinished:
            self._worker.withdraw(self)

    def fail(self, error: ApiError) -> None:
        """Ends the updates at once, even while the worker's thread is busy."""
        self._inbox.put_nowait(error)

    def post(self, message: Update | Progress | ApiError | None) -> None:
        """For the worker's thread. None accepts the jobs."""
        self._loop.call_soon_threadsafe(self._receive, message)

    def _salted(self, job: Job) -> Job:
        """No salt of a client's own can reach another key's cache."""
        if self.client is None:
            return job
        salt = self.salt_prefix + (job.options.get("cache_salt") or "")
        return job._replace(options=job.options | {"cache_salt": salt})

    def _receive(self, message: Update | Progress | ApiError | None) -> None:
        """A job that has ended frees its place at once, however slowly the client reads.

        One that saves or restores keeps it until its file has been dealt with.
        """
        if isinstance(message, ApiError):
            self._release(self._places)
        elif (
            isinstance(message, Update)
            and message.output
            and self._places
            and not self._jobs[message.job].native
        ):
            self._remember(message.job, message.output.tokens)
            self._release(1)
        self._inbox.put_nowait(message)

    def _remember(self, number: int, written: list[int]) -> None:
        texts, job, slot = self._worker.slot_texts, self._jobs[number], self._named_slot
        slot = self.slots[number] = slot if slot >= 0 else texts.choose(self.client, job.prompt, job.label)
        texts.put(self.client, slot, SlotText(job.prompt + written, job.options.get("cache_salt"), job.label))

    def _release(self, places: int) -> None:
        self._places -= places
        self._worker.reserved -= places
        if self._slot and not self._places:
            self._slot.release()
            self._slot = None

    async def _next(self) -> Update | Progress | None:
        message = await self._inbox.get()
        if isinstance(message, ApiError):
            self.error_status = message.status
            try:
                raise message
            finally:
                del message  # Its traceback holds this frame.
        return message


@dataclass
class _Running:
    ticket: Ticket
    job: int
    delivery: Delivery
    id: int
    options: Options
    prompt: PromptProgress
    stats: Stats = field(default_factory=Stats)
    has_new_line: bool = False

    def task(self) -> Task:
        client, tokens = self.ticket.client, self.stats.tokens
        return Task(self.id, client, self.options, self.prompt, tokens, self.has_new_line, running=True)


class Worker:
    """Runs inside a `with`. Requests join and leave between its steps."""

    def __init__(self, generator: Generator, max_queue: int) -> None:
        self.capacity = generator.info.n_parallel + max_queue
        # These five belong to the event loop.
        self.slot_texts = SlotTexts(generator.info.n_parallel)
        self.tickets: set[Ticket] = set()
        self.named_slots = defaultdict[tuple[str | None, int], asyncio.Lock](asyncio.Lock)
        self.reserved = self.held_back = 0
        self.broken = False
        """Whether a model file has changed, which only a restart mends."""
        self._generator = generator
        self.metrics = Metrics(self._load, lambda: generator.cache_usage)
        self._orders = SimpleQueue[Callable[[], None] | None]()
        self._requests: dict[Request, _Running] = {}
        self._ended: list[Task] = []
        self._ids = itertools.count()
        self._forwarding: Future[None] | None = None
        self._thread = threading.Thread(target=self._run, name="pydflash-worker")

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *exception: object) -> None:
        self._orders.put(None)
        self._thread.join()

    def admit(self, ticket: Ticket, jobs: Sequence[Job], delivery: Delivery) -> None:
        self._orders.put(partial(self._admit, ticket, jobs, delivery))

    def withdraw(self, ticket: Ticket) -> None:
        self._orders.put(partial(self._drop, ticket, "cancelled"))

    async def erase(self, labels: list[int]) -> int:
        result = Future[int]()

        def order() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(self._generator._engine.erase(labels))
                except Exception as error:
                    result.set_exception(ApiError.of(error))

        self._orders.put(order)
        return await asyncio.wrap_future(result)

    def tasks(self) -> list[Task]:
        """One a slot at most: those that run, and then the last that ended. Any thread may call it."""
        slots = self._generator.info.n_parallel
        running = [running.task() for running in list(self._requests.values())[:slots]]
        return [*running, *self._ended][:slots]

    def _load(self) -> tuple[int, int]:
        count = len(self._requests)
        running = min(count, self._generator.info.n_parallel)
        return running, count - running + self.held_back

    def _run(self) -> None:
        with ThreadPoolExecutor(1, "pydflash-forwarder") as forwarder:
            while self._take_orders():
                self._step()
                # A GPU would wait for all the forwarding, so that goes on during the next step.
                if len(self._requests) >= _MANY_REQUESTS:
                    self._forwarding = forwarder.submit(self._forward_all)
                else:
                    self._forward_all()

    def _take_orders(self) -> bool:
        """Says whether to go on. Later orders wait, so that no flood of them holds a round up."""
        for _ in range(self._orders.qsize() or int(not self._requests)):
            self._finish_forwarding()
            if (order := self._orders.get()) is None:
                return False
            order()
        return True

    def _step(self) -> None:
        if unfinished := sum(not request.done for request in list(self._requests)):
            self.metrics.record_step(min(unfinished, self._generator.info.n_parallel))
        try:
            self._generator.step()
        except Exception as error:
            self._finish_forwarding()
            self.broken |= isinstance(error, ModelError)
            if self._requests:
                self._fail_all(ApiError.fault(error))
        self._finish_forwarding()

    def _finish_forwarding(self) -> None:
        if self._forwarding:
            self._forwarding.result()
            self._forwarding = None

    def _forward_all(self) -> None:
        for request in list(self._requests):
            if running := self._requests.get(request):
                try:
                    self._forward(request, running)
                except Exception as error:
                    self._fail(running.ticket, error)

    def _admit(self, ticket: Ticket, jobs: Sequence[Job], delivery: Delivery) -> None:
        try:
            for number, job in enumerate(jobs):
                native = job.native or self._generator._native_request(job.prompt, job.options)
                native.label, native.replaces = job.label, job.replaces
                request = self._generator._engine.submit(native)
                if job.native:
                    ticket.native_request = request
                unread = PromptProgress(len(job.prompt), 0, 0, 0.0)
                self._requests[request] = _Running(
                    ticket, number, delivery, next(self._ids), job.options, unread
                )
        except Exception as error:
            self._fail(ticket, error)
        else:
            ticket.post(None)

    def _forward(self, request: Request, running: _Running) -> None:
        if (prompt := request.progress) and prompt != running.prompt:
            running.prompt = prompt
            running.ticket.written.setdefault(running.job, [])
            running.ticket.stats[running.job] = Stats(
                prompt.total, prompt.cached, prompt_seconds=prompt.seconds
            )
            if running.delivery == "progress and chunks":
                running.ticket.post(Progress(running.job, prompt))
        streams = running.delivery != "whole"
        while chunks := request.poll():  # a failure is raised by the poll after the chunks before it
            for chunk in chunks:
                before, running.stats = running.stats, chunk.stats
                running.ticket.stats[running.job] = running.stats
                self.metrics.record_progress(before, running.stats)
                running.ticket.written.setdefault(running.job, []).extend(chunk.tokens)
                running.has_new_line |= "\n" in chunk
                if chunk.finish_reason:
                    output = request.result()
                    self._end(request, "finished")
                    running.ticket.post(Update(running.job, chunk if streams else output, output))
                elif streams:
                    running.ticket.post(Update(running.job, chunk, None))

    def _fail_all(self, error: Exception) -> None:
        for ticket in {running.ticket for running in self._requests.values()}:
            self._fail(ticket, error)

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        self._drop(ticket, "failed")
        ticket.post(ApiError.of(error))
        error.__traceback__ = None  # Its frames hold the request, which holds the error.

    def _drop(self, ticket: Ticket, outcome: Outcome) -> None:
        for request in [request for request, running in self._requests.items() if running.ticket is ticket]:
            request.cancel()
            self._end(request, outcome)

    def _end(self, request: Request, outcome: Outcome) -> None:
        task = self._requests[request].task()
        task = task._replace(prompt=PromptProgress(0, 0, 0, 0.0), tokens=0, has_new_line=False, running=False)
        self.metrics.record_end(outcome)
        self._ended = [task, *self._ended][: self._generator.info.n_parallel]
        del self._requests[request]
