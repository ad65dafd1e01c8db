"""`fill_uninitialised`: a read of memory that was never written fails on every run.

Before:

    x_1 = input
    empty = empty([3])
    slice_1 = slice(empty, 0, 0, 2)
    copy_ = copy_(slice_1, x_1)
    return empty

After:

    x_1 = input
    empty = empty([3])
    filled = filled(empty, nan)
    slice_1 = slice(filled, 0, 0, 2)
    copy_ = copy_(slice_1, x_1)
    return filled

Result: [1.0, 1.0, nan]
"""

import torch
from listing import show
from torch.fx.experimental.proxy_tensor import make_fx

import guarded


def padded(x):
    scratch = torch.empty(3)
    scratch[:2] = x
    return scratch


gm = make_fx(padded)(torch.ones(2))
show("Before", gm)

guarded.passes.fill_uninitialised(gm, "nan")
show("After", gm)

print("Result:", gm(torch.ones(2)).tolist())
