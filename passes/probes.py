"""`add_probes`: the graph also returns a verdict, with one reading for each probe.

`log` can fail on ordinary values, so it is probed. `relu` cannot, and only hides its -inf.

Before:

    x = input
    log = log(x)
    relu = relu(log)
    return relu

After:

    x = input
    peak_1 = peak(x)
    log = log(x)
    peak_2 = peak(log)
    relu = relu(log)
    peak = peak(relu)
    pack = pack([peak, peak_1, peak_2])
    return (relu, pack)

Verdict for [0, 1]: {'relu': 0.0, 'x': 1.0, 'log': inf}
"""

import torch
from listing import show

import guarded

gm = torch.fx.symbolic_trace(lambda x: x.log().relu())
show("Before", gm)

guarded.passes.add_probes(gm)
show("After", gm)

_, verdict = gm(torch.tensor([0.0, 1.0]))
print("Verdict for [0, 1]:", dict(zip(gm.meta["guarded_probes"], verdict.tolist(), strict=True)))
