"""Tiny random drafters in their authors' checkpoint formats. The defaults fit the tiny targets.

folder = drafters.dflash2(window=32, seed=1).save(tmp_path / "draft")
"""

import numpy as np

from tests.support.checkpoint import Checkpoint
from tests.support.tokenizer import MASK, VOCAB
from tests.support.weights import RandomWeights

SLIDING, FULL = "sliding_attention", "full_attention"
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def dflash(
    *,
    seed=0,
    hidden=128,
    vocab=VOCAB,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=64,
    ffn=256,
    block_size=8,
    feature_layers=(0, 2),
    target_layers=4,
    mask_token=MASK,
    window=None,
    layer_types=None,
    is_causal=None,
    rope_theta=50_000.0,
    rope_scaling=None,
    attention_bias=False,
    output_multiplier=None,
    soft_cap=None,
    input_embedding_scale=None,
    own_head=False,
    draft_vocab=None,
):
    """A plain DFlash drafter. A setting that is None is left out of the config.

    `window` makes every layer slide, unless `layer_types` lists SLIDING or FULL for each.
    `rope_scaling` is LINEAR, YARN or the like. `draft_vocab` gives a smaller head of its own, with `d2t`.
    """
    layer_types = list(layer_types or [SLIDING if window else FULL] * layers)
    config = _without_none(
        architectures=["DFlashDraftModel"],
        model_type="qwen3",
        dtype="float32",
        hidden_act="silu",
        hidden_size=hidden,
        intermediate_size=ffn,
        vocab_size=vocab,
        draft_vocab_size=draft_vocab,
        num_hidden_layers=len(layer_types),
        num_target_layers=target_layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        attention_bias=attention_bias,
        rms_norm_eps=1e-6,
        max_position_embeddings=4096,
        rope_parameters={"rope_type": "default", "rope_theta": rope_theta} | (rope_scaling or {}),
        layer_types=layer_types,
        use_sliding_window=window is not None,
        sliding_window=window,
        is_causal=is_causal,
        tie_word_embeddings=False,
        dflash_config=_without_none(
            block_size=block_size,
            mask_token_id=mask_token,
            target_layer_ids=list(feature_layers),
            output_multiplier=output_multiplier,
            final_logit_softcapping=soft_cap,
            input_embedding_scale=input_embedding_scale,
        ),
    )

    random = RandomWeights(seed)
    tensors = {
        "fc.weight": random.linear(hidden, len(feature_layers) * hidden),
        "hidden_norm.weight": random.norm(hidden),
        "norm.weight": random.norm(hidden),
    }
    for i in range(len(layer_types)):
        layer = {
            "input_layernorm.weight": random.norm(hidden),
            "self_attn.q_norm.weight": random.norm(head_dim),
            "self_attn.k_norm.weight": random.norm(head_dim),
            "post_attention_layernorm.weight": random.norm(hidden),
            "mlp.gate_proj.weight": random.linear(ffn, hidden),
            "mlp.up_proj.weight": random.linear(ffn, hidden),
            "mlp.down_proj.weight": random.linear(hidden, ffn, gain=0.5),
            "self_attn.q_proj.weight": random.linear(heads * head_dim, hidden),
            "self_attn.k_proj.weight": random.linear(kv_heads * head_dim, hidden),
            "self_attn.v_proj.weight": random.linear(kv_heads * head_dim, hidden),
            "self_attn.o_proj.weight": random.linear(hidden, heads * head_dim),
        }
        if attention_bias:
            for name in (f"self_attn.{letter}_proj" for letter in "qkvo"):
                layer[f"{name}.bias"] = random.bias(len(layer[f"{name}.weight"]))
        tensors |= {f"layers.{i}.{name}": tensor for name, tensor in layer.items()}

    if own_head or draft_vocab:
        tensors["lm_head.weight"] = random.linear(draft_vocab or vocab, hidden, gain=2)
    if draft_vocab:
        target_ids = np.sort(random.rng.choice(vocab, draft_vocab, replace=False))
        tensors["d2t"] = target_ids - np.arange(draft_vocab, dtype=np.int64)
    return Checkpoint(config, tensors)


def dflash2(*, seed=0, rank=32, top_k=8, taps=2, group_size=16, **backbone):
    """DFlash with convolutions and a selector. It takes the options of `dflash` too."""
    model = dflash(seed=seed, **backbone)
    hidden, vocab = model.config["hidden_size"], model.config["vocab_size"]
    model.config["architectures"] = ["DFlash2DraftModel"]
    model.config["dflash_config"] |= {
        "conv_kernel_size": taps,
        "conv_group_size": group_size,
        "selector_rank": rank,
        "selector_top_k": top_k,
    }

    random = RandomWeights([seed, 1])
    for i in range(model.config["num_hidden_layers"]):
        for conv in (f"layers.{i}.attention_conv", f"layers.{i}.mlp_conv"):
            base = random.normal(2, taps, hidden, std=0.3)
            base[:, 0] += 1
            model.tensors[f"{conv}.base_kernel"] = base
            model.tensors[f"{conv}.kernel_projection.weight"] = random.linear(
                2 * taps * hidden // group_size, hidden, gain=0.3
            )
    model.tensors |= {
        "candidate_selector.hidden_projection.weight": random.linear(rank, hidden),
        "candidate_selector.predecessor_codebook": random.normal(vocab, rank),
        "candidate_selector.successor_codebook": random.linear(vocab, rank),
    }
    return model


def dspark(
    *,
    seed=0,
    rank=32,
    head_type="vanilla",
    sample_from_anchor=None,
    confidence=True,
    confidence_with_markov=True,
    block_size=7,
    **backbone,
):
    """DFlash with a Markov head: "vanilla", "gated" or "rnn". It takes the options of `dflash` too."""
    model = dflash(seed=seed, block_size=block_size, **backbone)
    hidden, vocab = model.config["hidden_size"], model.config["vocab_size"]
    model.config |= model.config.pop("dflash_config") | _without_none(
        architectures=["Qwen3DSparkModel"],
        markov_rank=rank,
        markov_head_type=head_type,
        sample_from_anchor=sample_from_anchor,
        enable_confidence_head=confidence,
        confidence_head_with_markov=confidence_with_markov,
    )

    random = RandomWeights([seed, 2])
    draft_vocab = model.config.get("draft_vocab_size", vocab)
    model.tensors["markov_head.markov_w1.weight"] = random.normal(vocab, rank)
    model.tensors["markov_head.markov_w2.weight"] = random.linear(draft_vocab, rank, gain=2)
    projections = {
        "vanilla": {},
        "gated": {"markov_head.gate_proj": (rank, hidden + rank)},
        "rnn": {"markov_head.joint_proj": (3 * rank, 2 * rank + hidden)},
    }[head_type]
    if confidence:
        projections["confidence_head.proj"] = (1, hidden + rank if confidence_with_markov else hidden)
    for name, (outputs, inputs) in projections.items():
        model.tensors[f"{name}.weight"] = random.linear(outputs, inputs, gain=2)
        model.tensors[f"{name}.bias"] = random.bias(outputs)
    return model


def mimo(*, seed=0, **backbone):
    """DFlash as Xiaomi's has it: with attention sinks, scaled values, and rope on half of each head."""
    model, random = dflash(seed=seed, **backbone), RandomWeights([seed, 3])
    model.config["partial_rotary_factor"] = 0.5
    model.config["dflash_config"] |= {"attention_value_scale": 0.612, "attention_sink_bias": True}
    for i in range(model.config["num_hidden_layers"]):
        sinks = 3 + random.normal(model.config["num_attention_heads"])
        model.tensors[f"layers.{i}.self_attn.attention_sink_bias"] = sinks
    return model


def dspark_gemma4(*, seed=0, **options):
    """DSpark on Gemma 4's global layers. It takes the options of `dspark` too."""
    model = dspark(seed=seed, kv_heads=1, own_head=True, soft_cap=30.0, **options)
    config, tensors, random = model.config, model.tensors, RandomWeights([seed, 4])
    hidden, rope = config["hidden_size"], {"partial_rotary_factor": 0.25, "rope_theta": 1e6}
    del config["hidden_act"]
    config |= {
        "architectures": ["Gemma4DSparkModel"],
        "model_type": "gemma4_text",
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_k_eq_v": True,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": 1,
        "head_dim": 32,  # These two are for sliding layers, of which it has none.
        "num_key_value_heads": 2,
        "rope_parameters": {"full_attention": rope | {"rope_type": "proportional"}},
    }
    tensors["embed_tokens.weight"] = random.linear(config["vocab_size"], hidden)
    for layer in (f"layers.{i}" for i in range(config["num_hidden_layers"])):
        del tensors[f"{layer}.self_attn.v_proj.weight"]
        tensors[f"{layer}.self_attn.k_norm.weight"] /= 4
        tensors[f"{layer}.pre_feedforward_layernorm.weight"] = random.norm(hidden)
        tensors[f"{layer}.post_feedforward_layernorm.weight"] = random.norm(hidden)
        tensors[f"{layer}.layer_scalar"] = random.uniform(1, low=0.3, high=0.7)
    return model


def arctic(
    method="sum_lstm", *, seed=0, hidden=128, vocab=VOCAB, width=64, steps=3, tied=True, scale_input=True
):
    """An Arctic speculator: "mlp", "sum_rnn" or "sum_lstm". Tied tensors are stored once."""
    if method == "sum_lstm" and not tied:
        raise ValueError("sum_lstm is defined only with tied weights")
    config = {
        "model_type": "mlp_speculator",
        "torch_dtype": "float32",
        "vocab_size": vocab,
        "n_predict": steps,
        "n_candidates": steps,
        "top_k_tokens_per_head": [1] * steps,
        "tie_weights": tied,
        "scale_input": scale_input,
    }
    if method == "mlp":
        config |= {"architectures": ["MLPSpeculatorPreTrainedModel"], "emb_dim": hidden, "inner_dim": width}
    else:
        config |= {
            "architectures": ["ArcticLSTMSpeculatorPreTrainedModel"],
            "method": method,
            "input_hidden_dim": hidden,
            "tie_lstm_embs": True,
        } | dict.fromkeys(["emb_dim", "inner_dim", "proj_dim"], str(width))

    if method == "sum_lstm":
        embedding, norms = "forget_emb", ["cell_ln", "state_ln"]
        projections = ["forget_proj", "input_proj", "output_proj", "cell_proj"]
    else:
        embedding, norms, projections = "emb", ["ln"], ["proj"]
    inner = ".0" if method == "sum_rnn" else ""
    width = width or hidden
    random, tensors = RandomWeights(seed), {}
    for i in range(1 if tied else steps):
        tensors[f"{embedding}.{i}{inner}.weight"] = random.linear(vocab, width, gain=2)
        tensors[f"head.{i}.weight"] = random.linear(vocab, width, gain=4)
        for name in norms:
            tensors[f"{name}.{i}{inner}.weight"] = random.norm(width)
            tensors[f"{name}.{i}{inner}.bias"] = random.bias(width)
    for i in range(min(steps, 2) if tied else steps):
        for name in projections:
            tensors[f"{name}.{i}{inner}.weight"] = random.linear(width, width if i else hidden, gain=2)
    return Checkpoint(config, tensors)


def _without_none(**settings):
    return {key: value for key, value in settings.items() if value is not None}
