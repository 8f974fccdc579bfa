"""The DSpark Markov head, for one request."""

from dataclasses import dataclass

import numpy as np

from tests.support.reference.backbone import head_and_ids
from tests.support.reference.layers import linear, ranking, scale_and_cap, sigmoid, under
from tests.support.reference.noise import pick


@dataclass
class Steps:
    tokens: np.ndarray  # [steps], the target's ids
    logits: np.ndarray  # [steps, rows of w2], before temperature
    embeddings: np.ndarray  # [steps, R]
    confidence: np.ndarray | None = None  # [steps]


def run(
    weights,
    base_logits,
    prev,
    *,
    hidden=None,
    target_ids=None,
    output_multiplier=1.0,
    soft_cap=None,
    temperature=0.0,
    seed=0,
    positions=None,
    top_k=None,
    forced=None,
):
    """Walks `base_logits` [steps, V] from the token `prev`. Step i takes the noise of `positions[i]`.

    `weights` are a checkpoint's tensors under "markov_head.". Gated and rnn heads need `hidden` [steps, H].
    `top_k` leaves only the best base logits. With `forced` [steps], the walk goes on from those tokens
    instead of its own picks.
    """
    w1, w2 = weights["markov_w1.weight"], weights["markov_w2.weight"]
    target_ids = np.arange(len(w2)) if target_ids is None else target_ids
    state, steps = np.zeros(w1.shape[1]), []
    for i, base in enumerate(base_logits):
        u = e = w1[prev].astype(np.float64)
        if "gate_proj.weight" in weights:
            u = sigmoid(linear(weights, "gate_proj", np.concatenate([hidden[i], e]))) * e
        elif "joint_proj.weight" in weights:
            a, c, o = np.split(linear(weights, "joint_proj", np.concatenate([state, e, hidden[i]])), 3)
            u, state = np.tanh(o), sigmoid(a) * state + (1 - sigmoid(a)) * np.tanh(c)
        logits = scale_and_cap(base + w2 @ u, output_multiplier, soft_cap)
        if top_k:
            logits[ranking(base)[top_k:]] = -np.inf
        token = pick(logits, target_ids, temperature, seed, i if positions is None else positions[i])
        steps.append((token, logits, e))
        prev = token if forced is None else forced[i]
    return Steps(*map(np.array, zip(*steps, strict=True)))


def draft(model, block, target_head, anchor, **sampling):
    """A DSpark checkpoint's draft from its backbone's hidden block. `sampling` is passed to `run`."""
    hidden = np.asarray(block, np.float64)[0 if model.setting("sample_from_anchor", True) else 1 :]
    head, target_ids = head_and_ids(model, target_head)
    steps = run(
        under(model.tensors, "markov_head."),
        hidden @ head.T,
        anchor,
        hidden=hidden,
        target_ids=target_ids,
        output_multiplier=model.setting("output_multiplier", 1.0),
        soft_cap=model.setting("final_logit_softcapping"),
        **sampling,
    )
    if model.setting("enable_confidence_head"):
        with_markov = model.setting("confidence_head_with_markov", True)
        evidence = np.concatenate([hidden, steps.embeddings], axis=-1) if with_markov else hidden
        steps.confidence = sigmoid(linear(model.tensors, "confidence_head.proj", evidence))[:, 0]
    return steps
