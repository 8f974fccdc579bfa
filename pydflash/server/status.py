"""The status routes: /models, /props, /slots and the page at /."""

import math
from datetime import UTC, datetime
from html import escape

import gguf

from pydflash._version import __version__
from pydflash.errors import BadValueError, ModelError
from pydflash.formats.header import read_header
from pydflash.generation import Generator
from pydflash.server.params import params
from pydflash.server.reply import Json
from pydflash.server.settings import Settings
from pydflash.server.worker import Worker

_VOCAB_TYPES = {"llama": 1, "gpt2": 2, "bert": 3, "t5": 4, "rwkv": 5, "plamo2": 6, "gemma4": 2}  # llama.h's
_FILE_TYPES = {int(kind): kind.name.partition("_")[2] for kind in gguf.LlamaFileType}


def model(generator: Generator, settings: Settings) -> Json:
    header = read_header(generator.info.target)
    meta = {
        "vocab_type": _VOCAB_TYPES.get(str(header.keys.get("tokenizer.ggml.model"))),
        "n_vocab": generator.info.vocab_size,
        "n_ctx": generator.info.n_ctx,
        "n_ctx_train": header.keys.get(f"{header.architecture}.context_length"),
        "n_embd": header.keys.get(f"{header.architecture}.embedding_length"),
        "n_params": sum(math.prod(tensor.shape) for tensor in header.tensors.values()),
        "size": sum(tensor.nbytes for tensor in header.tensors.values()),
        "ftype": _FILE_TYPES.get(header.keys.get("general.file_type", -1), ""),
    }
    now = datetime.now(UTC).replace(microsecond=0)
    return {
        "id": settings.model,
        "aliases": [settings.model, *settings.aliases],
        "tags": [],
        "object": "model",
        "architecture": {"input_modalities": ["text"], "output_modalities": ["text"]},
        "created": int(now.timestamp()),
        "owned_by": "pydflash",
        "meta": meta,
        # Anthropic's clients read these.
        "type": "model",
        "display_name": settings.model,
        "created_at": now.isoformat(),
        "lifecycle": "active",
        "max_input_tokens": generator.info.n_ctx - 1,
    }


def model_list(model: Json) -> Json:
    """Under `data` as OpenAI and Anthropic list models, and under `models` as Ollama does."""
    names = dict.fromkeys(("name", "model"), model["id"])
    details = {
        **dict.fromkeys(("parent_model", "family", "parameter_size"), ""),
        "format": "gguf",
        "families": [],
        "quantization_level": model["meta"]["ftype"],
    }
    ollamas = {
        **names,
        **dict.fromkeys(("modified_at", "size", "digest", "description", "parameters"), ""),
        "type": "model",
        "tags": [],
        "capabilities": ["completion"],
        "details": details,
    }
    page = {"has_more": False, "first_id": model["id"], "last_id": model["id"]}
    return {"object": "list", "data": [model], "models": [ollamas], **page}


def props(generator: Generator, settings: Settings, model: Json) -> Json:
    tokenizer = generator.tokenizer
    bos, eos = tokenizer.bos_and_eos
    try:
        source, capabilities = tokenizer.template_source(), tokenizer.capabilities(with_tools=True)
    except (BadValueError, ModelError):  # A chat will say why.
        source, capabilities = "", {}
    defaults = params(settings.defaults, generator.info, settings)
    return {
        "default_generation_settings": {"params": defaults, "n_ctx": generator.info.n_ctx},
        "total_slots": generator.info.n_parallel,
        "model_alias": settings.model,
        "model_path": str(generator.info.target),
        "model_ftype": model["meta"]["ftype"],
        "media_marker": "",
        "modalities": {"vision": bool(generator.info.mmproj), "video": False, "audio": False},
        "endpoint_slots": settings.slots,
        "endpoint_props": False,
        "endpoint_metrics": True,
        "chat_template": source,
        "chat_template_caps": capabilities,
        "bos_token": bos,
        "eos_token": eos,
        "build_info": f"pydflash {__version__}",
        "is_sleeping": False,
        "ui": False,
        "ui_settings": {},
        "cors_proxy_enabled": False,
    }


def slots(generator: Generator, settings: Settings, worker: Worker, client: str | None) -> list[Json]:
    """Busy ones come first. They hold no text, and of another key's task they show only that it runs.

    As in llama-server, an idle one shows the settings of an ended task, without its counts.
    """
    info = generator.info
    idle = {"n_ctx": info.n_ctx, "speculative": info.chain_refusal is None, "is_processing": False}
    found: list[Json] = [{"id": id, **idle} for id in range(info.n_parallel)]
    for slot, task in zip(found, worker.tasks(), strict=False):
        slot["is_processing"] = task.running
        if task.client != client:
            continue
        shown, prompt = params(task.options, info, settings, public=True), task.prompt
        left = shown["n_predict"] - task.tokens if task.running and shown["n_predict"] >= 0 else -1
        progress = {"has_new_line": task.has_new_line, "n_remain": left, "n_decoded": task.tokens}
        slot |= {
            "id_task": task.id,
            "n_prompt_tokens": prompt.total,
            "n_prompt_tokens_processed": prompt.processed - prompt.cached,
            "n_prompt_tokens_cache": prompt.cached,
            "params": shown,
            "next_token": [{"has_next_token": task.running, **progress}],
        }
    return found


def page(generator: Generator, settings: Settings, worker: Worker, url: str) -> str:
    info, total = generator.info, worker.metrics.totals.copy()
    speed = "nothing has been generated yet"
    if total["rounds"]:
        tokens = total["tokens_of_rounds"]
        rate, per_round = tokens / total["decode_seconds"], tokens / total["rounds"]
        speed = f"{rate:.0f} tokens a second in a reply, {per_round:.2f} a round"
    rows = {
        "Model": settings.model,
        "Drafter": " and ".join(info.draft_sources) or "none",
        "Device": f"{info.device} ({info.device_description})",
        "Context": f"{info.n_ctx_pool} tokens, shared by {info.n_parallel} slots",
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
