"""Settings of real models that llama.cpp's test models lack. Each names the test model that it changes."""

YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 16.0,
    "rope.scaling.original_context_length": 16,
}
EXPERT_GROUPS = {
    "expert_count": 16,
    "expert_group_count": 4,
    "expert_group_used_count": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 2.5,
}
LARGE_GEMMA4 = {
    "block_count": 6,
    "embedding_length_per_layer_input": 0,
    "attention.shared_kv_layers": 0,
    "attention.sliding_window_pattern": [1, 1, 0, 1, 1, 0],
    "attention.head_count_kv": [2, 2, 1, 2, 2, 1],
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "rope.dimension_count": 512,
    "rope.dimension_count_swa": 256,
}
EXPERTS = {"expert_count": 6, "expert_used_count": 2, "expert_feed_forward_length": 96}
RWKV7_RANKS = {f"attention.{part}_lora_rank": 32 for part in ("decay", "iclr", "value_residual_mix", "gate")}
MAMBA2_HEADS = {"ssm.time_step_rank": 8}
# The tests' indexers choose more keys than a short text has.
SPARSE = {"attention.indexer.top_k": 16}
# The indexer's keys are narrower than the heads, and the sweep's prompt has the token that ends an n-gram.
QWEN_FLASH_NEXT = {
    "block_count": 4,
    "attention.compress_ratios": [0, 4, 0, 4],
    "attention.head_count": 6,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ple.eos_token_id": 70,
}

VARIANTS = {
    "arwkv7+ranks": ("arwkv7", RWKV7_RANKS | {"token_shift_count": 1}),
    "baichuan+13b": (
        "baichuan",
        {
            "block_count": 40,
            "embedding_length": 64,
            "feed_forward_length": 64,
            "rope.dimension_sections": [0] * 4,
        },
    ),
    "bailingmoe2+groups": ("bailingmoe2+moe", EXPERT_GROUPS),
    "deepseek2+v3": (
        "deepseek2+moe",
        EXPERT_GROUPS | YARN | {"attention.head_count": 4, "rope.scaling.yarn_log_multiplier": 0.1},
    ),
    "deepseek32+sparse": ("deepseek32+moe", SPARSE),
    "dots3note+sparse": ("dots3note+moe", SPARSE),
    "gemma4+26b-a4b": ("gemma4", LARGE_GEMMA4 | EXPERTS),
    "gemma4+31b": ("gemma4", LARGE_GEMMA4),
    "glm-dsa+sparse": ("glm-dsa+moe", SPARSE),
    "glm5-next+sparse": ("glm5-next+moe", SPARSE),
    "gpt-oss+yarn": ("gpt-oss+moe", YARN),
    "granitehybrid+small": ("granitehybrid", MAMBA2_HEADS | {"residual_scale": 0.22}),
    "hy_v4+sparse": ("hy_v4+moe", SPARSE),
    "kimi-k31+sparse": ("kimi-k31+moe", SPARSE),
    "llama4+scout": ("llama4+moe", {"expert_count": 16, "expert_used_count": 1}),
    "minimax-m3+sparse": ("minimax-m3+moe", {"attention.indexer.top_k": 4}),
    # Its attention is sharp. With 16 keys, llama.cpp's own Q8_0 logits move by 0.13 of their spread if the
    # norms' weights change by 2e-4, so no two engines could agree.
    "mistral-large4+sparse": ("mistral-large4+moe", {"attention.indexer.top_k": 32}),
    "mistral3+ministral": (
        "mistral3",
        YARN | {"attention.temperature_scale": 0.1, "rope.scaling.yarn_log_multiplier": 1.0},
    ),
    "nemotron_h_moe+nano": (
        "nemotron_h_moe",
        EXPERTS | MAMBA2_HEADS | {"expert_shared_feed_forward_length": 192},
    ),
    "phi3+mini": (
        "phi3",
        {
            "rope.dimension_count": 48,
            "rope.scaling.original_context_length": 64,
            "rope.scaling.attn_factor": 1.19,
        },
    ),
    "rwkv7+ranks": ("rwkv7", RWKV7_RANKS),
    "qwen4exp+flash-next": ("qwen4exp+moe", SPARSE | QWEN_FLASH_NEXT),
    "qwen4exp+sparse": ("qwen4exp+moe", SPARSE),
}
