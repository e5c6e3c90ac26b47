"""Print the ops that online-dispatch blames, in a program whose softplus overflows."""

import torch

import online_dispatch


@torch.library.custom_op("jobs::softplus", mutates_args=())
def softplus(x: torch.Tensor) -> torch.Tensor:
    return x.exp().add(1).log()


online_dispatch.register_reference(softplus, lambda x: torch.logaddexp(x, torch.zeros_like(x)))
with online_dispatch.check("faulty", quiet=True) as run:
    softplus(torch.tensor([1.0, 50.0]) * 2).neg()
print(*(call.op for call in run.failures))
