"""`add_grad_norm`: a graph that returns gradients also returns their total norm.

Before:

    w_1 = input
    x_1 = input
    dot = dot(w_1, x_1)
    ones_like = ones_like(dot)
    mul = mul(ones_like, x_1)
    return mul

After:

    w_1 = input
    x_1 = input
    dot = dot(w_1, x_1)
    ones_like = ones_like(dot)
    mul = mul(ones_like, x_1)
    norm = norm(mul)
    pack = pack([norm])
    total_norm = total_norm(pack)
    return (mul, total_norm)

Norm of [3e25, 4e25], whose squares overflow float32: 5e+25
"""

import torch
from listing import show
from torch.fx.experimental.proxy_tensor import make_fx

import guarded

gradient = torch.func.grad(lambda w, x: w.dot(x))
gm = make_fx(gradient)(torch.ones(2), torch.ones(2))
show("Before", gm)

guarded.passes.add_grad_norm(gm)
show("After", gm)

_, norm = gm(torch.ones(2), torch.tensor([3e25, 4e25]))
print(f"Norm of [3e25, 4e25], whose squares overflow float32: {norm.item():.3g}")
