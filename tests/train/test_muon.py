import torch

from pydflash.train.muon import Muon


def test_it_makes_the_updates_of_pytorchs():
    random = torch.Generator().manual_seed(0)
    first = [torch.randn(shape, generator=random) for shape in [(24, 40), (40, 24), (24, 40), (16, 16)]]
    ours, theirs = ([torch.nn.Parameter(matrix.clone()) for matrix in first] for _ in range(2))
    optimizers = Muon(ours, 0.5), torch.optim.Muon(theirs, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    for size in 1, 10, 0.1:
        for own, other in zip(ours, theirs, strict=True):
            own.grad = size * torch.randn(own.shape, generator=random)
            other.grad = own.grad.clone()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 0.1
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=4e-3, rtol=0)
