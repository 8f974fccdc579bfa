"""The target writes the corpus: both sides of chats of its own, or the answers to a user's prompts."""

import random
from collections import abc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from pydflash.errors import BadValueError
from pydflash.generation import Generator, Options
from pydflash.generation.chat.request import ChatInputs
from pydflash.generation.results import Output, Request
from pydflash.train.batches import Chat
from pydflash.train.openers import SYSTEM_MESSAGES, draw_opener, end_question, tool_definition
from pydflash.train.user_text import MIN_ANSWER

Script = abc.Generator[tuple[list[int], Options], Output, Chat]
"""Writes one chat. It yields each request that it needs, and is sent that request's output."""

_MARK = "PYDFLASH_MESSAGE"
_LONGEST_QUESTION, _PLAIN_OPENING, _LONGEST_ANSWER = 128, 24, 1024
# Of the target's own chats. Most are cut short, since late in an answer a small model often repeats itself.
_ANSWER_LIMITS = (256, 256, 256, 512, _LONGEST_ANSWER)
_GREEDY_SHARE, _FOLLOW_UP_SHARE = 0.65, 0.5
_SAMPLED_ANSWERS = 3  # to each of a user's prompts, after its greedy one
_STEPS_AT_ONCE = 8  # New prompts then share a pass, and the passes between are CUDA graphs.


@dataclass(frozen=True)
class _Frame:
    """A template's text around the messages."""

    before_question: str = ""
    after_question: str = ""
    before_follow_up: str | None = None


class Author:
    """Makes the scripts. A chat depends only on the seed and on its number, whichever process writes it."""

    def __init__(self, generator: Generator, n_ctx: int, seed: int, greedy_first: int) -> None:
        """The first `greedy_first` chats have greedy answers, as held-out ones should."""
        self._tokenizer, self._n_ctx, self._seed = generator.tokenizer, n_ctx, seed
        self._greedy_first = greedy_first
        self._special_tokens = set(self._tokenizer.special_tokens)
        self._frames: dict[object, _Frame | None] = {}

    def scripts(
        self, given: Sequence[Chat | list[int]], own_chats: int | None
    ) -> Iterator[Callable[[int], Script]]:
        """What writes each chat from its number. A user's whole chats come first, and need no request."""
        given = random.Random(self._seed).sample(given, len(given))
        prompts = [item for item in given if isinstance(item, list)]
        yield from (partial(_as_it_is, item) for item in given if isinstance(item, Chat))
        yield from (partial(self._answer, prompt, True) for prompt in prompts)
        if own_chats is not None or not given:
            yield from (self._own_chat for _ in (count() if own_chats is None else range(own_chats)))
        else:
            yield from (partial(self._answer, prompt, False) for prompt in prompts * _SAMPLED_ANSWERS)

    def _answer(self, prompt: list[int], greedy: bool, number: int) -> Script:
        answer = yield prompt, self._answering(prompt, greedy, _LONGEST_ANSWER, self._choice(number))
        return _chat(number, prompt + answer.tokens, [False] * len(prompt) + [True] * len(answer.tokens))

    def _own_chat(self, number: int) -> Script:
        choice, tokenizer = self._choice(number), self._tokenizer
        greedy = number < self._greedy_first or choice.random() < _GREEDY_SHARE
        opener = draw_opener(choice, with_tools=tokenizer.has_chat_template)
        system = choice.choice(SYSTEM_MESSAGES) if choice.random() < 0.15 else None
        thinks = choice.random() < 0.5
        frame = self._frame(system, opener.tools, thinks) or self._frame(None, (), thinks)
        if frame is None:
            raise BadValueError(
                f"the chat template rejects a lone question, or fills half of n_ctx (-c) {self._n_ctx}"
            )
        # Not every template ends a user's turn with a token that ends generation.
        ends = self._special_tokens.intersection(tokenizer.tokenize(frame.after_question, False, True))

        tokens: list[int] = []
        in_answer: list[bool] = []

        def with_text(text: str) -> list[int]:
            if not tokens:
                return tokenizer.encode(text or "The", None, None)
            more = tokenizer.tokenize(text, False, True)
            return tokens + more[more[:1] == tokens[-1:] :]  # The answer has its end token already.

        before, opening = frame.before_question, opener.text
        while (room := self._n_ctx - len(start := with_text(before + opening))) > 2 * MIN_ANSWER or (
            not tokens and room > 3
        ):
            longest = min(_LONGEST_QUESTION if tokenizer.has_chat_template else _PLAIN_OPENING, room // 3)
            question = yield (
                start,
                _sampling(1.0, choice) | Options(max_tokens=longest, stop_token_ids=sorted(ends)),
            )
            runs_on = tokenizer.has_chat_template and question.finish_reason != "stop"
            asked = end_question(opening, question.text) if runs_on else opening + question.text
            prompt = with_text((before + asked).rstrip() + frame.after_question)
            if len(prompt) > self._n_ctx - MIN_ANSWER:
                break
            answer = yield prompt, self._answering(prompt, greedy, choice.choice(_ANSWER_LIMITS), choice)
            in_answer += [False] * (len(prompt) - len(tokens)) + [True] * len(answer.tokens)
            tokens = prompt + answer.tokens
            if (
                answer.finish_reason != "stop"
                or frame.before_follow_up is None
                or choice.random() > _FOLLOW_UP_SHARE
            ):
                break
            before = frame.before_follow_up
            opening = choice.choice(["", draw_opener(choice, with_tools=False).text])
        return _chat(number, tokens, in_answer)

    def _frame(self, system: str | None, tools: tuple[int, ...], thinks: bool) -> _Frame | None:
        """None if the template rejects such a chat, or it leaves too little room."""
        if not self._tokenizer.has_chat_template:
            return _Frame()

        def parts(*roles: str) -> list[str]:
            messages = [{"role": "system", "content": system}] if system else []
            messages += [{"role": role, "content": _MARK} for role in roles]
            chat = ChatInputs(messages, list(map(tool_definition, tools)), {"enable_thinking": thinks})
            try:
                return chat.render(self._tokenizer.renderer).text().decode(errors="replace").split(_MARK)
            except BadValueError:
                return []

        if (key := (system, tools, thinks)) not in self._frames:
            # After a call comes the tool's result, which nobody writes here.
            first, later = parts("user"), [] if tools else parts("user", "assistant", "user")
            fits = (
                len(first) == 2
                and len(self._tokenizer.tokenize("".join(first), False, True)) < self._n_ctx // 2
            )
            self._frames[key] = (
                _Frame(first[0], first[1], later[2] if len(later) == 4 else None) if fits else None
            )
        return self._frames[key]

    def _answering(self, prompt: list[int], greedy: bool, limit: int, choice: random.Random) -> Options:
        longest = min(limit, self._n_ctx - len(prompt))
        return _sampling(0 if greedy else 0.6, choice) | Options(max_tokens=longest)

    def _choice(self, number: int) -> random.Random:
        return random.Random(f"{self._seed} {number}")


def run_scripts(
    generators: Sequence[Generator], scripts: Iterator[Script], interrupted: Callable[[], bool]
) -> abc.Generator[Chat, None, None]:
    """Keeps every slot busy, and yields the chats as they end. A script is taken only when a slot is free.

    The generators step in threads of their own, but the scripts all run in the caller's.
    """
    running: dict[Generator, dict[Request, Script]] = {generator: {} for generator in generators}

    def advance(generator: Generator, script: Script, output: Output | None) -> Iterator[Chat]:
        try:
            prompt, options = next(script) if output is None else script.send(output)
        except StopIteration as end:
            yield end.value
        else:
            running[generator][generator.submit(prompt, **options)] = script

    def step(generator: Generator) -> Generator:
        for _ in range(_STEPS_AT_ONCE):
            if interrupted() or not generator.step():
                break
        return generator

    with ThreadPoolExecutor(len(generators)) as pool:
        stepping: set[Future[Generator]] = set()
        resting = list(generators)
        while resting:
            for generator in resting:
                own, slots = running[generator], generator.info.n_parallel
                for request in [request for request in own if request.done]:
                    yield from advance(generator, own.pop(request), request.result())
                while not interrupted() and len(own) < slots and (script := next(scripts, None)):
                    yield from advance(generator, script, None)
                if own and not interrupted():
                    stepping.add(pool.submit(step, generator))
            done, stepping = wait(stepping, return_when=FIRST_COMPLETED)
            resting = [future.result() for future in done]


def choose_held_out(chats: Sequence[Chat], most: int) -> list[Chat]:
    """The first that have different prompts, and at most a fifth of such."""
    firsts: dict[bytes, Chat] = {}
    for chat in chats:
        firsts.setdefault(chat.prompt.tobytes(), chat)
    return list(firsts.values())[: min(most, max(1, len(firsts) // 5))]


def _as_it_is(chat: Chat, number: int) -> Script:
    yield from ()
    return replace(chat, number=number)


def _sampling(temperature: float, choice: random.Random) -> Options:
    """The engine fetches no whole rows of logits from a GPU for a small top-k."""
    return Options(temperature=temperature, top_k=32, top_p=1.0, min_p=0.0, seed=choice.getrandbits(31))


def _chat(number: int, tokens: list[int], in_answer: list[bool]) -> Chat:
    return Chat(number, np.array(tokens, np.int32), np.array(in_answer, np.bool_))
