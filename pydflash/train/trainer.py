"""The optimizer's steps, and the tokens a round on held-out chats."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pydflash.train.batches import Batch, Chat, anchor_mask, whole_batches
from pydflash.train.loss import Labels, Loss, feature_errors, picks, position_weights
from pydflash.train.model import Drafter
from pydflash.train.muon import Muon
from pydflash.train.plan import Plan
from pydflash.train.ranks import Ranks
from pydflash.train.target import Target, Teacher

# A run sees each chat many times. With less decay, the drafter learns more of them by heart.
_MATRIX_DECAY, _TABLE_DECAY = 0.15, 0.5


class Trainer:
    def __init__(self, target: Target, plan: Plan, held_out: Sequence[Chat], ranks: Ranks, seed: int) -> None:
        """The drafter starts with random weights, which are the same in every rank."""
        shape, self._plan, self._ranks, self._seed = plan.shape, plan, ranks, seed
        self._teacher = teacher = Teacher(target, shape.feature_layers, shape.target_layers, plan.n_ctx)
        self._held_out = [Batch(chats, plan.batch_size) for chats in whole_batches(held_out, plan.batch_size)]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.model = Drafter(shape, teacher.embedding, teacher.head)
        sample = self._held_out[0]
        self.model.measure_features(teacher.read(sample)[0][self._upload(sample.in_answer)])
        if target.on_gpu:
            for layer in self.model.layers:
                layer.compile(dynamic=False)
        self._loss = Loss(self.model, teacher.output_multiplier, teacher.soft_cap)
        self._optimizers = _optimizers(self.model)
        # A tensor for each kept batch would split the allocator's cached blocks, and waste a third of them.
        self._kept_batches: list[Batch | None] = [None] * (1 + max(plan.replay_gaps, default=0))
        ring = partial(torch.empty, len(self._kept_batches), plan.batch_size, device=target.device)
        self._rings = (
            ring(self.model.fc.in_features, dtype=target.dtype),
            ring(shape.top_k, dtype=torch.int64),
            ring(shape.top_k),
        )

    def step(self, batch: Batch, upcoming: Batch, number: int, rate: float, feature_weight: float) -> None:
        """The target reads the `upcoming` batch meanwhile."""
        features, labels = self._features_and_labels(batch)
        self._teacher.read_ahead(upcoming)

        anchors = batch.random_anchors(np.random.default_rng([self._seed, self._ranks.rank, number]))
        places, inside = batch.blocks(anchors, self._plan.shape.block_size)
        tokens, before = self._upload(batch.tokens), self._upload(places[..., :-1].ravel())
        counted = self._upload(inside).flatten(0, 1)
        with self._autocast():
            hidden = self._hidden(batch, features, anchors)
            losses, chances = self._loss(hidden, labels, tokens, before)
            deepest = features[before, -hidden.shape[-1] :]
            losses = losses + feature_weight * feature_errors(self.model, hidden, deepest)
        loss = losses @ position_weights(chances.view(counted.shape), counted).flatten()
        loss.backward()
        self._ranks.average(parameter.grad for parameter in self.model.parameters())
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        self.model.zero_grad()

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")  # Compiling for it would take longer than all its calls do.
    def tokens_per_round(self) -> float:
        """What a greedy chain gives on the held-out answers, if each round starts where the last ends."""
        tokens = rounds = 0
        for batch in self._held_out:
            features, _ = self._teacher.read(batch)
            accepted = np.zeros(len(batch.tokens), np.int64)
            for anchors in batch.all_anchors():
                places, inside = batch.blocks(anchors, self._plan.shape.block_size)
                previous = self._upload(batch.tokens[places[..., :-1]].ravel())
                with self._autocast():
                    picked = picks(self.model, self._hidden(batch, features, anchors), previous)
                right = inside & (picked.cpu().numpy().reshape(inside.shape) == batch.tokens[places[..., 1:]])
                accepted[anchors] = right.cumprod(-1).sum(-1)
            next_round = 0
            for anchor in np.flatnonzero(anchor_mask(batch.in_answer)):
                tokens += 1
                if anchor >= next_round:
                    rounds += 1
                    next_round = anchor + accepted[anchor] + 1
        return tokens / rounds

    def is_finite(self) -> bool:
        return all(parameter.isfinite().all() for parameter in self.model.parameters())

    def state(self) -> dict[str, Tensor]:
        """The parameters and the optimizers' moments, by name."""
        tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for optimizer in self._optimizers:
            for name, parameter in self.model.named_parameters():
                moments = optimizer.state.get(parameter, {})
                tensors |= {f"optimizer/{name}/{key}": value for key, value in moments.items()}
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        """A checkpoint of format 1 need not have the feature head, which then starts anew."""
        new_head = self.model.feature_head.state_dict(prefix="feature_head.")
        self.model.load_state_dict(new_head | under(tensors, "model/"))
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        for optimizer in self._optimizers:
            # A state dict numbers an optimizer's parameters in the order of its groups.
            own = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
            moments = {place: under(tensors, f"optimizer/{name}/") for place, name in enumerate(own)}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})

    def _features_and_labels(self, batch: Batch) -> tuple[Tensor, Labels]:
        """They stay in a ring until the batch has had its last step."""
        place = batch.number % len(self._kept_batches)
        features, tokens, shares = (ring[place] for ring in self._rings)
        if self._kept_batches[place] is not batch:
            features[:], final = self._teacher.read(batch)
            tokens[:], shares[:] = self._loss.labels(final)
            self._kept_batches[place] = batch
        return features, Labels(tokens, shares)

    def _hidden(self, batch: Batch, features: Tensor, anchors: NDArray[np.int64]) -> Tensor:
        """[drafted positions, H]. The anchor's own row drafts nothing."""
        inputs = map(self._upload, (batch.positions, anchors, batch.tokens[anchors]))
        return self.model(features, *inputs, self._plan.n_ctx)[:, :, 1:].flatten(0, 2)

    def _upload(self, array: NDArray[Any]) -> Tensor:
        """It does not wait for the GPU, so a step is launched while the one before still runs."""
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._teacher.device, non_blocking=True)

    def _autocast(self) -> torch.autocast:
        head = self.model.head
        return torch.autocast(head.device.type, torch.bfloat16, enabled=head.dtype == torch.bfloat16)


def under(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _optimizers(model: Drafter) -> list[torch.optim.Optimizer]:
    """Muon for the matrices and AdamW for the rest. Muon iterates in bfloat16, so a CPU gets only AdamW."""
    matrices, tables, rest = [], [], []
    for name, parameter in model.named_parameters():
        if name.endswith(".own"):
            tables.append(parameter)
        elif name.endswith(".weight") and parameter.ndim == 2:
            matrices.append(parameter)
        else:
            rest.append(parameter)
    groups = [{"params": tables, "weight_decay": _TABLE_DECAY}, {"params": rest, "weight_decay": 0.0}]
    if model.head.dtype != torch.bfloat16:
        return [
            torch.optim.AdamW(
                [*groups, {"params": matrices, "weight_decay": _MATRIX_DECAY}], betas=(0.9, 0.98), fused=True
            )
        ]
    return [
        torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True),
        Muon(matrices, weight_decay=_MATRIX_DECAY),
    ]
