"""llama.cpp's flags that have no counterpart here, so that a pasted command line runs or says why not.

In these tables, a flag that ends with `=` takes a value. A flag that a parser has already is left as it is.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydflash.terminal.console import warn


@dataclass(frozen=True)
class Foreign:
    implied: str
    """Each asks for what happens anyway."""
    ignored: dict[str, str]
    """These cannot change the text. Each key ends the warning about its flags."""
    refused: dict[str, str] = field(default_factory=dict)
    """By the reason."""


_PRESET = "name the model with -hf"

SHARED = Foreign(
    implied="""
        --no-display-prompt --no-warmup --simple-io --swa-full
        --op-offload --repack --no-skip-chat-parsing
    """,
    ignored={
        "": """
            --warmup --perf --no-perf --check-tensors --no-op-offload -nr --no-repack --no-host -lzm=
            --lazy-mode= --moe-cache-cpu-share= -bs --backend-sampling -dt= --defrag-thold=

            -tb= --threads-batch= -C= --cpu-mask= -Cr= --cpu-range= --cpu-strict= --prio= --poll= -Cb=
            --cpu-mask-batch= -Crb= --cpu-range-batch= --cpu-strict-batch= --prio-batch= --poll-batch= --numa=

            --log-disable --log-file= --log-jsonl --no-log-jsonl --log-prompts-dir= --log-colors= -v --verbose
            --log-verbose -lv= --verbosity= --log-verbosity= --log-prefix --no-log-prefix --log-timestamps
            --no-log-timestamps

            -td= --threads-draft= --spec-draft-threads= -tbd= --threads-batch-draft=
            --spec-draft-threads-batch= -Cd= --cpu-mask-draft= --spec-draft-cpu-mask= -Crd= --cpu-range-draft=
            --spec-draft-cpu-range= --cpu-strict-draft= --spec-draft-cpu-strict= --prio-draft=
            --spec-draft-prio= --poll-draft= --spec-draft-poll= -Cbd= --cpu-mask-batch-draft=
            --spec-draft-cpu-mask-batch= --cpu-strict-batch-draft= --spec-draft-cpu-strict-batch=
            --prio-batch-draft= --spec-draft-prio-batch= --poll-batch-draft= --spec-draft-poll-batch=

            -cd= --ctx-size-draft= -ngld= --gpu-layers-draft= --n-gpu-layers-draft= --spec-draft-ngl= -devd=
            --device-draft= --spec-draft-device= -ctkd= --cache-type-k-draft= --spec-draft-type-k= -ctvd=
            --cache-type-v-draft= --spec-draft-type-v= -otd= --override-tensor-draft=
            --spec-draft-override-tensor= -cmoed --cpu-moe-draft --spec-draft-cpu-moe -ncmoed=
            --n-cpu-moe-draft= --spec-draft-n-cpu-moe= --spec-draft-ncmoe= --spec-draft-n-ubatch=

            --draft-min= --draft-n-min= --spec-draft-n-min= --draft-p-split= --spec-draft-p-split=
            --spec-draft-backend-sampling --no-spec-draft-backend-sampling --spec-draft-sampling=
            --spec-ngram-mod-n-min= --spec-ngram-mod-n-match= --spec-ngram-simple-size-n=
            --spec-ngram-simple-min-hits= --spec-ngram-map-k-size-n= --spec-ngram-map-k-min-hits=
            --spec-ngram-map-k4v-size-n= --spec-ngram-map-k4v-min-hits= --spec-ngram-size-n=
            --spec-ngram-min-hits= -lcs= --lookup-cache-static= -lcd= --lookup-cache-dynamic=
        """,
        ", whose projector runs beside the target": "-mmdev= --mmproj-device=",
        ", which reads no video": "--video-fps= --video-timestamp-interval= --video-ffmpeg-dir=",
    },
    refused={
        "it would change the text": """
            --control-vector= --control-vector-scaled= --control-vector-layer-range= --override-kv= -sp
            --special -gan= --grp-attn-n= -gaw= --grp-attn-w= --in-prefix= --in-suffix= --in-prefix-bos
            --spec-synth-len= --spec-synth-rates=
        """,
        "only the main command takes images": "--image=",
        "it reads only text and images": "--audio= --video= -bf= --binary-file=",
        "--reasoning-format none leaves the reasoning in the content": "--skip-chat-parsing",
        "-cnv chats": "-i --interactive -if --interactive-first",
        "it runs on this machine's devices alone": "--rpc=",
        "the parts of a split model must lie side by side": "--ple= --shard=",
        "download the model, or name it with -hf": "-mu= --model-url= -dr= --docker-repo=",
        "download the projector, and name it with --mmproj": "-mmu= --mmproj-url=",
        "`hf cache ls` lists the hub's models": "-cl --cache-list",
        "--help lists the flags": "--completion-bash",
        _PRESET: """
            --gpt-oss-20b-default --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default
        """,
    },
)

OF_CLI = Foreign(
    implied="--show-timings",
    ignored={
        "": "--no-show-timings --verbose-prompt --display-prompt -mli --multiline-input",
        ", whose terminal shows the reasoning as it is": "--reasoning-format=",
    },
    refused={
        "it runs the model itself": "--server-base=",
        "redirect standard output, which holds only the text": "-o= --output= --output-file=",
    },
)

OF_SERVER = Foreign(
    implied="--metrics -cb --cont-batching --cache-idle-slots -kvu --kv-unified",
    ignored={
        "": """
            -no-kvu --no-kv-unified --no-cache-idle-slots -nocb --no-cont-batching
            --cache-reuse= -sps= --slot-prompt-similarity= --props --sleep-idle-seconds=
            --threads-http= --tags= --cors-methods= --cors-headers= --cors-credentials --no-cors-credentials
            --mtmd-batch-max-tokens=
        """,
        ", which writes only text": "--tts-lang= --tts-voice= --pooling= --embd-normalize=",
        ", which has no chat page": """
            --ui --webui --no-ui --no-webui --ui-config= --webui-config= --ui-config-file=
            --webui-config-file= --ui-mcp-proxy --webui-mcp-proxy --no-ui-mcp-proxy --no-webui-mcp-proxy
            --ui-mcp-proxy-allow-private-urls --connect --connect-code=
        """,
        ", which leaves tools to its clients": """
            --tools= --tools-runtime= --allow-unauthenticated-tools --mcp-servers-config= --mcp-servers-json=
            -ag --agent -no-ag --no-agent
        """,
    },
    refused={
        "it only generates text": "--embedding --embeddings --rerank --reranking --embd-gemma-default",
        "it has no TLS, so put a proxy in front of it": "--ssl-key-file= --ssl-cert-file=",
        "it serves one model": """
            --models-dir= --models-preset= --models-max= --models-memory-margin= --models-autoload
            --no-models-autoload
        """,
        "adapters are fixed at the start": "--lora-init-without-apply",
        "/infill puts the prefix first": "--spm-infill",
        _PRESET: """
            --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec
            --fim-qwen-14b-spec --fim-qwen-30b-default
        """,
    },
)


def add_foreign_flags(parser: argparse.ArgumentParser, foreign: Foreign = SHARED) -> None:
    def add(flags: str, action: type[argparse.Action], const: str = "") -> None:
        for entry in flags.split():
            flag, hidden = entry.removesuffix("="), argparse.SUPPRESS
            if flag not in getattr(parser, "flags", ()):
                nargs = 0 if flag == entry else None
                parser.add_argument(
                    flag, action=action, nargs=nargs, const=const, default=hidden, help=hidden
                )

    add(foreign.implied, _Implied)
    for remark, flags in foreign.ignored.items():
        add(flags, _Ignored, remark)
    for reason, flags in foreign.refused.items():
        add(flags, _Refused, reason)


class _Implied(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        self.tell(parser, self.option_strings[0])

    def tell(self, parser: argparse.ArgumentParser, flag: str) -> None:
        pass


class _Ignored(_Implied):
    def tell(self, parser: argparse.ArgumentParser, flag: str) -> None:
        warn(f"{flag} has no effect in pydflash{self.const}")


class _Refused(_Implied):
    def tell(self, parser: argparse.ArgumentParser, flag: str) -> None:
        parser.error(f"pydflash does not have {flag}: {self.const}")
