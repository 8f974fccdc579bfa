"""The DFlash2 selector. It takes the arguments of `pydflash.Selector`."""

from dataclasses import dataclass

import numpy as np

from tests.support.reference.backbone import head_and_ids
from tests.support.reference.layers import log_softmax, ranking, scale_and_cap, without_nan
from tests.support.reference.noise import pick


@dataclass
class TreeScores:
    anchor: int
    ids: np.ndarray  # [n, K]
    logprobs: np.ndarray  # [n, K]
    hproj: np.ndarray  # [n, R]
    succ: np.ndarray  # [n, K, R]
    pred: np.ndarray  # [1 + nK, R]

    def after(self, prefix):
        """The scores of the K candidates that may follow `prefix`, which leaves the anchor out."""
        i, top_k = len(prefix), self.ids.shape[1]
        row = 1 + (i - 1) * top_k + list(self.ids[i - 1]).index(prefix[-1]) if i else 0
        return self.logprobs[i] + self.succ[i] @ (self.pred[row] * self.hproj[i])

    def topk(self, prefix, next_depth):
        if not 1 <= next_depth <= len(self.ids) or len(prefix) != next_depth - 1:
            raise ValueError(f"no depth {next_depth} after {len(prefix)} tokens")
        scores = without_nan(self.after(prefix))
        order = ranking(scores)
        return log_softmax(scores)[order], self.ids[next_depth - 1, order]


@dataclass
class Selector:
    lm_head: np.ndarray
    hidden_projection: np.ndarray
    predecessor_codebook: np.ndarray
    successor_codebook: np.ndarray
    top_k: int = 16
    output_multiplier: float = 1.0
    soft_cap: float | None = None
    target_ids: np.ndarray | None = None  # of lm_head's rows, for a reduced vocabulary

    @classmethod
    def from_checkpoint(cls, model, target_head):
        head, target_ids = head_and_ids(model, target_head)
        return cls(
            head,
            model.tensors["candidate_selector.hidden_projection.weight"],
            model.tensors["candidate_selector.predecessor_codebook"],
            model.tensors["candidate_selector.successor_codebook"],
            model.setting("selector_top_k"),
            model.setting("output_multiplier", 1.0),
            model.setting("final_logit_softcapping"),
            target_ids,
        )

    def score_candidates(self, hidden, last_token, temperature=1.0):
        rows = np.asarray(hidden, np.float64)[1:]
        logits = without_nan(scale_and_cap(rows @ self.lm_head.T, self.output_multiplier, self.soft_cap))
        best = ranking(logits)[:, : self.top_k]
        ids = best if self.target_ids is None else self.target_ids[best]
        with np.errstate(invalid="ignore"):  # a row of NaN has no probabilities
            logprobs = np.take_along_axis(log_softmax(logits / temperature), best, axis=-1)
        return TreeScores(
            anchor=int(last_token),
            ids=ids,
            logprobs=logprobs,
            hproj=rows @ self.hidden_projection.T,
            succ=self.successor_codebook[ids].astype(np.float64),
            pred=self.predecessor_codebook[[last_token, *ids.flat]].astype(np.float64),
        )

    def select_chain(self, hidden, last_token, temperature=0.0, seed=0, position=0):
        """[anchor, token 1, ...]. When sampling, token 1 takes the noise of `position`, and so on."""
        scores, chain = self.score_candidates(hidden, last_token), []
        for i, ids in enumerate(scores.ids):
            chain.append(pick(scores.after(chain), ids, temperature, seed, position + i))
        return np.array([last_token, *chain], np.int32)
