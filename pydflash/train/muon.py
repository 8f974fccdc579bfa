"""The Muon optimizer, for all matrices of one shape at once.

`torch.optim.Muon` makes the same updates, but launches its kernels a matrix at a time. For a small drafter
that takes as long as the rest of the step.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS, _NEWTON_SCHULZ_FACTORS = 5, (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": own} for own in by_shape.values()], {"weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices, rate = group["params"], group["lr"]
            for matrix in matrices:
                if not self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
            gradients = [matrix.grad for matrix in matrices]
            momenta = [self.state[matrix]["momentum"] for matrix in matrices]
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            updates = _orthogonalized(torch.stack(torch._foreach_lerp(gradients, momenta, _MOMENTUM)))
            torch._foreach_mul_(matrices, 1 - rate * group["weight_decay"])
            # This gives an update the root mean square of AdamW's, so both take the same learning rate.
            torch._foreach_add_(matrices, updates.unbind(), alpha=-rate * 0.2 * max(matrices[0].shape) ** 0.5)


def _orthogonalized(matrices: Tensor) -> Tensor:
    """Brings the singular values of each near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).bfloat16()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ_FACTORS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.mT if tall else x).to(matrices.dtype, memory_format=torch.contiguous_format)
