"""A probe must not change a result through the fusions that it sets off."""

import torch
import torch._inductor.config

import guarded


@torch._inductor.config.patch(force_disable_caches=True)
def test_the_result_of_a_scatter_is_read_only_when_it_is_whole():
    def loss(x, weight):
        scaled = x * weight
        ordered = (-scaled.abs()).exp().tanh().exp().sort(1).values
        return torch.cat([ordered[:, :2], scaled[:, 2:]], 1).mean()

    x, weight = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)
    compiled = torch.compile(loss, backend=guarded.backend(level="ops"))
    ours, eager = (torch.autograd.grad(call(x, weight), weight) for call in (compiled, loss))
    torch.testing.assert_close(ours, eager)
