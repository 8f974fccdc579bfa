"""Awaiting requests and iterating over them."""

import asyncio
import gc
import threading
import weakref

import pytest

from tests.generation.plain import DEFAULTS
from tests.generation.rig import random_prompt

PROMPTS = [random_prompt(length, seed=length) for length in (20, 1, 45)]
PROMPT = PROMPTS[0]
ENDLESS = {"ignore_eos": True, "context_shift": True, "speculation": "chain"}


def run(coroutine):
    """A slot that is never freed would otherwise hang the test."""
    return asyncio.run(asyncio.wait_for(coroutine, 120))


def test_tasks_get_the_texts_of_lone_requests_in_any_loop(rig):
    generator = rig.load("narrow llama", "dflash2", n_parallel=2)

    async def gathered():
        return await asyncio.gather(*(generator.agenerate(prompt, **DEFAULTS) for prompt in PROMPTS))

    async def streamed():
        return [chunk async for chunk in generator.astream(PROMPT, **DEFAULTS)]

    outputs, chunks = run(gathered()), run(streamed())
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        rig.plain("narrow llama").check(output, prompt)
    assert "".join(chunks) == outputs[0].text and chunks[-1].finish_reason == "length"


def test_the_loop_runs_while_a_step_does(rig):
    in_step, loop_ran = threading.Event(), threading.Event()

    def draft(*_):
        in_step.set()
        assert loop_ran.wait(60)
        return []

    async def main():
        task = asyncio.create_task(rig.load("llama", draft).agenerate(PROMPT, **ENDLESS, max_tokens=4))
        await asyncio.to_thread(in_step.wait, 60)
        loop_ran.set()
        return await task

    assert len(run(main()).tokens) == 4


@pytest.mark.parametrize("ending", ["cancel", "cancel a stream", "break"])
def test_an_abandoned_request_frees_the_only_slot(ending, rig):
    drafting = threading.Event()
    generator = rig.load("llama", lambda *_: drafting.set() or [])

    async def read():
        async for _ in generator.astream(PROMPT, **ENDLESS):
            if ending == "break":
                break

    async def main():
        task = asyncio.create_task(generator.agenerate(PROMPT, **ENDLESS) if ending == "cancel" else read())
        if ending != "break":
            await asyncio.to_thread(drafting.wait, 60)
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() == (ending != "break")
        return await generator.agenerate(PROMPTS[2], **DEFAULTS)

    rig.plain().check(run(main()), PROMPTS[2])
    assert not generator.step()


def test_an_error_reaches_its_own_task_alone(rig):
    generator = rig.load("llama", lambda *_: 1 / 0, n_parallel=2)

    async def main():
        asked = [{"speculation": "chain"}, {"top_k": "many"}, {"max_tokens": -2}, {"speculation": "off"}]
        tasks = (generator.agenerate(PROMPT, **DEFAULTS | options) for options in asked)
        return await asyncio.gather(*tasks, return_exceptions=True)

    failed, bad_type, bad_value, output = run(main())
    assert isinstance(failed, ZeroDivisionError) and isinstance(bad_type, TypeError)
    assert isinstance(bad_value, ValueError)
    rig.plain().check(output, PROMPT)


def test_a_thread_generates_beside_a_task_and_closing_ends_the_task(rig):
    generator = rig.load("llama", lambda *_: [], n_parallel=2)

    async def main():
        stream = generator.astream(PROMPT, **ENDLESS)
        await anext(stream)
        output = await asyncio.to_thread(generator.generate, PROMPTS[2], **DEFAULTS)
        generator.close()
        with pytest.raises(RuntimeError, match=r"cancelled|closed"):
            async for _ in stream:
                pass
        return output

    rig.plain().check(run(main()), PROMPTS[2])


def test_a_generator_that_was_awaited_can_be_collected(rig):
    generator = rig.load()
    run(generator.agenerate(PROMPT, max_tokens=2))
    gone = weakref.ref(generator)
    del generator
    gc.collect()
    assert gone() is None
