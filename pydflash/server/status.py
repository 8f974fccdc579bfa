"""What a server says about itself: /models, /props, /slots and the page at /."""

import math
import time
from html import escape

from pydflash._version import __version__
from pydflash.errors import BadValueError
from pydflash.formats.header import read_header
from pydflash.generation import Generator
from pydflash.server.chat_prompt import Templates
from pydflash.server.params import params
from pydflash.server.reply import Json
from pydflash.server.settings import Settings
from pydflash.server.worker import Worker


def model(generator: Generator, settings: Settings) -> Json:
    header = read_header(generator.info.target)
    meta = {
        "n_vocab": generator.info.vocab_size,
        "n_ctx": generator.info.n_ctx,
        "n_ctx_train": header.keys.get(f"{header.architecture}.context_length"),
        "n_embd": header.keys.get(f"{header.architecture}.embedding_length"),
        "n_params": sum(math.prod(tensor.shape) for tensor in header.tensors.values()),
        "size": sum(tensor.nbytes for tensor in header.tensors.values()),
    }
    return {
        "id": settings.model,
        "aliases": [settings.model],
        "tags": [],
        "object": "model",
        "architecture": {"input_modalities": ["text"], "output_modalities": ["text"]},
        "created": int(time.time()),
        "owned_by": "pydflash",
        "meta": meta,
    }


def model_list(model: Json) -> Json:
    """Under `data` as OpenAI lists models, and under `models` as Ollama does."""
    names = dict.fromkeys(("name", "model"), model["id"])
    ollamas = names | {"type": "model", "capabilities": ["completion"], "details": {"format": "gguf"}}
    return {"object": "list", "data": [model], "models": [ollamas]}


def props(templates: Templates) -> Json:
    generator, settings = templates.generator, templates.settings
    bos, eos = generator.tokenizer.bos_and_eos
    try:
        capabilities = templates.for_tools.capabilities
    except BadValueError:  # A chat will say why.
        capabilities = {}
    return {
        "default_generation_settings": {"params": params(settings.defaults), "n_ctx": generator.info.n_ctx},
        "total_slots": generator.info.n_parallel,
        "model_alias": settings.model,
        "model_path": str(generator.info.target),
        "modalities": {"vision": False, "video": False, "audio": False},
        "endpoint_slots": settings.slots,
        "endpoint_props": False,
        "endpoint_metrics": True,
        "chat_template": generator.tokenizer.chat_template or "",
        "chat_template_caps": capabilities,
        "bos_token": bos,
        "eos_token": eos,
        "build_info": f"pydflash {__version__}",
        "is_sleeping": False,
        "ui": False,
        "cors_proxy_enabled": False,
    }


def slots(generator: Generator, worker: Worker) -> list[Json]:
    """Busy ones come first. As in llama-server, they hold no text."""
    info, running = generator.info, worker.running()
    speculative = info.draft_kind is not None and info.chain_refusal is None
    found: list[Json] = [
        {"id": lane, "n_ctx": info.n_ctx, "speculative": speculative, "is_processing": lane < len(running)}
        for lane in range(info.n_parallel)
    ]
    for slot, stats in zip(found, running, strict=False):
        slot["n_prompt_tokens"], slot["n_prompt_tokens_cache"] = stats.prompt_tokens, stats.cached_tokens
        slot["next_token"] = [{"has_next_token": True, "n_decoded": stats.tokens}]
    return found


def page(generator: Generator, settings: Settings, worker: Worker, url: str) -> str:
    info, total = generator.info, worker.metrics.totals
    speed = "nothing has been generated yet"
    if total["rounds"]:
        tokens = total["rounds"] + total["accepted_tokens"]
        rate, per_round = tokens / total["decode_seconds"], tokens / total["rounds"]
        speed = f"{rate:.0f} tokens a second in a reply, {per_round:.2f} a round"
    rows = {
        "Model": settings.model,
        "Drafter": f"{info.draft.name} ({info.draft_kind})" if info.draft else "none",
        "Device": f"{info.device} ({info.device_description})",
        "Context": f"{info.n_parallel} x {info.n_ctx} tokens",
        "Speed": speed,
        "OpenAI's clients": f"OPENAI_BASE_URL={url}/v1",
        "Anthropic's clients": f"ANTHROPIC_BASE_URL={url}",
        "llama.cpp's clients": url,
    }
    table = "".join(f"<tr><th>{escape(name)}<td>{escape(value)}\n" for name, value in rows.items())
    style = "body { font-family: system-ui; margin: 2em } th { text-align: left; padding: 0.3em 1em 0.3em 0 }"
    return (
        f'<!doctype html>\n<meta charset="utf-8">\n<title>pydflash</title>\n<style>{style}</style>\n'
        f"<h1>pydflash {escape(__version__)}</h1>\n<table>\n{table}</table>\n"
    )
