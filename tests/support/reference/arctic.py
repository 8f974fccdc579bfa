"""The Arctic speculators: MLP, sum_rnn and sum_lstm."""

import math

import numpy as np

from tests.support.reference.layers import linear, ranking, rms_norm, sigmoid

EPS = 1e-6


def propose(model, hidden, last_tokens, n, forced=None):
    """The tokens [B, n] and logits [B, n, V] that follow `hidden` [B, H] and `last_tokens` [B].

    With `forced` [B, n], each step goes on from those tokens instead of its own picks.
    """
    config, tensors = model.config, model.tensors
    method, tied = config.get("method", "mlp"), config["tie_weights"]
    inner = ".0" if method == "sum_rnn" else ""
    state_weight = 0.5 ** (0.5 / config["n_predict"])
    alpha = math.sqrt((1 - state_weight**2) * tensors["head.0.weight"].shape[1] / 2) / state_weight

    def activate(norm, x):
        x = rms_norm(x, tensors[f"{norm}.weight"], EPS) + tensors[f"{norm}.bias"]
        return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2

    state, cell, tokens, logits = np.asarray(hidden, np.float64), 0, [np.asarray(last_tokens)], []
    if config["scale_input"]:
        state = rms_norm(state, 1, EPS) / math.sqrt(2)
    for step in range(n):
        i, j = (0, min(step, 1)) if tied else (step, step)
        if method == "sum_lstm":
            z = alpha * tensors[f"forget_emb.{i}.weight"][tokens[-1]].astype(np.float64)
            forget, enter, leave, new = (
                linear(tensors, f"{gate}_proj.{j}", state) + z
                for gate in ("forget", "input", "output", "cell")
            )
            cell = sigmoid(forget) * cell + sigmoid(enter) * activate(f"cell_ln.{i}", new)
            state = sigmoid(leave) * activate(f"state_ln.{i}", cell)
        else:
            z = alpha * tensors[f"emb.{i}{inner}.weight"][tokens[-1]].astype(np.float64)
            state = activate(f"ln.{i}{inner}", linear(tensors, f"proj.{j}{inner}", state) + z)
        logits.append(linear(tensors, f"head.{i}", state))
        tokens.append(ranking(logits[-1])[:, 0] if forced is None else forced[:, step])
    return np.stack(tokens[1:], axis=1), np.stack(logits, axis=1)
