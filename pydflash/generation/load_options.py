"""The keywords of `Generator`, by topic. None gives any of them its default.

Those without a description have the meaning and the default of llama.cpp's flag of that name.
"""

from collections.abc import Sequence
from typing import Literal, TypedDict

from pydflash.formats.resolve import StrPath


class PlacementOptions(TypedDict, total=False):
    """Where the target's weights lie, and how many threads work on them."""

    n_threads: int | None
    n_gpu_layers: int | Literal["auto"] | None
    """A number, -1 for all, or by default as many as fit."""
    split_mode: str | None
    tensor_split: Sequence[float] | None
    main_gpu: int | None
    override_tensor: Sequence[tuple[str, str]] | None
    """Regular expressions for tensors' names, each with their device, such as "cpu"."""
    moe_cache_mib: int | None
    """The GPU's cache of experts that lie in host memory. By default it takes the free memory; 0 is none."""
    load_mode: Literal["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"] | None
    fit_target: Sequence[int] | None
    """The MiB that "auto" leaves free on each GPU."""
    fit_ctx: int | None
    """The least `n_ctx` that "auto" chooses."""


class CacheOptions(TypedDict, total=False):
    """The KV cache, the passes that fill it, and the reuse of prompts."""

    n_ctx_per_slot: int | None
    """The most tokens of one request. Without `n_ctx`, the pool has so many for each slot, if they fit."""
    n_batch: int | None
    n_ubatch: int | None
    flash_attn: bool | None
    cache_type_k: str | None
    cache_type_v: str | None
    kv_offload: bool | None
    ctx_checkpoints: int | None
    checkpoint_min_step: int | None
    cache_ram: int | None
    """MiB of host memory for the caches of conversations that have lost their slot."""


class ModelOptions(TypedDict, total=False):
    """Changes to what the target's file says."""

    lora: Sequence[tuple[StrPath, float]] | None
    """Adapters, as GGUF files, PEFT folders or hub names, each with its scale."""
    rope_scaling: Literal["none", "linear", "yarn"] | None
    rope_freq_base: float | None
    rope_freq_scale: float | None
    yarn_orig_ctx: int | None
    yarn_ext_factor: float | None
    yarn_attn_factor: float | None
    yarn_beta_fast: float | None
    yarn_beta_slow: float | None


class DraftOptions(TypedDict, total=False):
    """The sources of drafts, and the limits that all requests' drafts keep to."""

    spec_type: str | Sequence[str] | None
    """The sources, by llama.cpp's names, such as "draft-dflash,ngram-mod"."""
    max_tree_budget: int | None
    """The most tokens in a draft tree: 64 by default, and up to 255."""
    draft_max: int | None
    """The deepest draft of a small model or an MTP layer, and for a recurrent target on ggml's kernels."""
    draft_screen: bool | None
    """Whether the drafter finds its candidates through a low-bit copy of `lm_head`."""
    sample_from_anchor: bool | None
    """Whether the first row of a block drafts too. By default the drafter's file says."""


class TemplateOptions(TypedDict, total=False):
    """How a chat becomes a prompt."""

    chat_template: str | None
    """Jinja text or a name such as "llama3", in place of the file's template."""
    jinja: bool | None
    """If False, the built-in template of llama.cpp's that resembles the Jinja text is used."""


class ImageOptions(TypedDict, total=False):
    """How images are read, and where they may come from."""

    mmproj: StrPath | Literal[False] | None
    """The projector that reads images. By default it is the one in the target's repository or checkpoint."""
    mmproj_offload: bool | None
    image_min_tokens: int | None
    image_max_tokens: int | None
    media_path: StrPath | None
    """The folder that an image's file: URL may name files in."""
    media_allow_urls: bool | None
    """Whether an image's http: or https: URL is downloaded, if its address is a public one."""
    media_allow_private_urls: bool | None
    """Whether it is downloaded from any address, such as one on this machine's network."""


class LoadOptions(PlacementOptions, CacheOptions, ModelOptions, DraftOptions, TemplateOptions, ImageOptions):
    """All keywords of `Generator` besides those in its signature."""
