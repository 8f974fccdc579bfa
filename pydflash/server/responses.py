"""The reply of OpenAI's Responses API: /v1/responses."""

import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from pydflash.generation import Generator, Output
from pydflash.server import wire
from pydflash.server.blocks import Block, BlockReply
from pydflash.server.custom_tools import CustomInput
from pydflash.server.errors import ApiError
from pydflash.server.reply import Json, prompt_progress, timings
from pydflash.server.responses_input import ResponsesChat
from pydflash.server.settings import Settings
from pydflash.server.worker import Progress

# A call of a built-in tool is an object, so it has no deltas, and is sent when it is whole.
_STREAMS = {
    "content": "response.output_text",
    "reasoning_content": "response.reasoning_text",
    "function": "response.function_call_arguments",
    "custom": "response.custom_tool_call_input",
}
_ID_PREFIXES = {"content": "msg", "reasoning_content": "rs", "call": "fc"}


class ResponsesReply(BlockReply):
    def __init__(self, generator: Generator, settings: Settings, body: ResponsesChat) -> None:
        super().__init__(generator, settings, body)
        self._id, self._created = secrets.token_hex(12), int(time.time())
        self._sequence = itertools.count()
        self._chat = body
        self._custom_inputs = defaultdict[int, CustomInput](CustomInput)

    def progress(self, progress: Progress) -> str:
        event = {"type": "response.in_progress", "response": self._response("in_progress")}
        return self._send([event | prompt_progress(progress)])

    def failure(self, error: ApiError) -> str:
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return self._send([{"type": "response.failed", "response": failed}])

    def _send(self, events: Iterable[Json]) -> str:
        return super()._send(event | {"sequence_number": next(self._sequence)} for event in events)

    def _begin(self) -> Iterator[Json]:
        for kind in "response.created", "response.in_progress":
            yield {"type": kind, "response": self._response("in_progress")}

    def _open(self, block: Block) -> Iterator[Json]:
        if self._kind(block) in _STREAMS:
            yield self._added(block)
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._place(block), "part": _part(block)}

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        if self._kind(block) == "custom":
            text = self._custom_inputs[block.index].feed(text)
        if text and self._kind(block) in _STREAMS:
            yield self._stream_event(block, "delta") | {"delta": text}

    def _close(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        match self._kind(block):
            case "function":
                yield self._stream_event(block, "done") | {"name": item["name"], "arguments": block.text}
            case "custom":
                yield self._stream_event(block, "done") | {"input": item["input"]}
            case "content" | "reasoning_content":
                yield self._stream_event(block, "done") | {"text": block.text}
                yield {"type": "response.content_part.done", **self._place(block), "part": _part(block)}
            case _:
                yield self._added(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _added(self, block: Block) -> Json:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        return {"type": "response.output_item.added", "output_index": block.index, "item": item}

    def _end(self, output: Output) -> Iterator[Json]:
        response = self._answer(output)
        yield {"type": f"response.{response['status']}", "response": response, "timings": response["timings"]}

    def _answer(self, output: Output) -> Json:
        stats, cut = output.stats, output.finish_reason == "length"
        reasoning = self._generator.tokenize("".join(self._reasoning), parse_special=False)
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": stats.cached_tokens,
                "cache_write_tokens": stats.prompt_tokens - stats.cached_tokens,
            },
            "output_tokens": stats.tokens,
            "output_tokens_details": {"reasoning_tokens": min(len(reasoning), stats.tokens)},
            "total_tokens": stats.prompt_tokens + stats.tokens,
        }
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "completed_at": int(time.time()),
            "usage": usage,
            "timings": timings(stats),
        }

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": list(map(self._item, self._blocks)),
            **self._chat.repeated,
        }

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "completed"}
        if block.kind == "call":
            return item | {"call_id": block.call.id} | self._call(block)
        if block.kind == "reasoning_content":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _call(self, block: Block) -> Json:
        """In the form of its tool's type. A built-in tool's that is cut short can only be a function's."""
        tool, arguments = self._chat.tool(block.call.name), wire.load_object(block.text)
        if arguments is not None and (typed := _built_in_call(tool.type, arguments)):
            return typed
        call = {"name": tool.name or tool.type, "status": "incomplete" if arguments is None else "completed"}
        if tool.namespace:
            call["namespace"] = tool.namespace
        if tool.type == "custom":
            return call | {"type": "custom_tool_call", "input": self._custom_inputs[block.index].text}
        return call | {"type": "function_call", "arguments": block.text}

    def _kind(self, block: Block) -> str:
        return self._chat.tool(block.call.name).type if block.kind == "call" else block.kind

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _place(self, block: Block) -> Json:
        part = {} if block.kind == "call" else {"content_index": 0}
        return {"item_id": self._item_id(block), "output_index": block.index, **part}

    def _stream_event(self, block: Block, stage: str) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "content" else {}
        return {"type": f"{_STREAMS[self._kind(block)]}.{stage}", **self._place(block), **logprobs}


def _built_in_call(tool_type: str, arguments: Json) -> Json | None:
    match tool_type, arguments:
        case "local_shell", {"command": list()}:
            return {"type": "local_shell_call", "action": {"env": {}, **arguments, "type": "exec"}}
        case "shell", {"commands": list()}:
            return {"type": "shell_call", "action": arguments, "environment": {"type": "local"}}
        case "apply_patch", {"type": "delete_file", "path": str(path)}:
            return {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": path}}
        case "apply_patch", {"type": "create_file" | "update_file", "path": str(), "diff": str()}:
            return {"type": "apply_patch_call", "operation": arguments}
        case "tool_search", _:
            return {"type": "tool_search_call", "arguments": arguments, "execution": "client"}
    return None


def _part(block: Block) -> Json:
    if block.kind == "reasoning_content":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
