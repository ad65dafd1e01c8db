"""Fine-tune distilgpt2 on Python's documentation, under the guard and under plain Inductor.

pip install transformers
python examples/finetune_distilgpt2.py                              # no alarm, the same losses
python examples/finetune_distilgpt2.py --fault backward --block 3   # names that block and line
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import guarded


class BadForward(nn.Module):
    """An activation that is not defined for negative inputs."""

    def forward(self, x):
        return x * torch.log(x)


class BadBackward(nn.Module):
    """An activation whose values are all finite, but not its derivatives."""

    def forward(self, x):
        return torch.sqrt(x * (x > 0))


FAULTS = {"forward": BadForward, "backward": BadBackward}


def load_batches(name, steps, batch, length):
    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    needed = steps * batch * length
    if needed > len(tokens):
        raise SystemExit(f"the text has {len(tokens)} tokens, and these steps need {needed}")
    return torch.tensor(tokens[:needed]).view(steps, batch, length)


def load_model(name, device):
    model = AutoModelForCausalLM.from_pretrained(name)
    model.loss_type = "ForCausalLM"  # otherwise transformers logs a warning, which breaks the graph
    return model.to(device).train()


def train(model, batches, **compiler):
    torch.manual_seed(0)  # dropout is on, and the guard leaves the random stream as it is
    compiled = torch.compile(model, **compiler)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    for tokens in batches.to(model.device):
        loss = compiled(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    guarded.check()  # on a GPU, the last verdicts may still be on their way
    return torch.stack(losses).tolist()


def parse(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or another GPT-2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--fault", choices=FAULTS, help="put a faulty activation into one block")
    parser.add_argument("--block", type=int, default=3)
    parser.add_argument("--inner", choices=("inductor", "aot_eager"), default="inductor")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    return args


def main(argv=None):
    args = parse(argv)
    batches = load_batches(args.model, args.steps, args.batch, args.length)
    model = load_model(args.model, args.device)
    if args.fault:
        blocks = model.transformer.h
        if not 0 <= args.block < len(blocks):
            raise SystemExit(f"--block must be from 0 to {len(blocks) - 1}")
        blocks[args.block].mlp.act = FAULTS[args.fault]()

    print("compiling and training under the guard ...", flush=True)
    try:
        losses = train(model, batches, backend="guarded", options={"guarded.inner": args.inner})
    except guarded.NonFiniteError as error:
        if not args.fault:
            raise
        print(f"\nguarded.NonFiniteError: {error}")
        return
    if args.fault:
        raise SystemExit("the fault was not found")

    print(f"compiling and training under plain {args.inner} ...", flush=True)
    plain = train(load_model(args.model, args.device), batches, backend=args.inner)
    print("step   guarded     plain")
    for step, (ours, theirs) in enumerate(zip(losses, plain, strict=True)):
        print(f"{step:4}  {ours:8.5f}  {theirs:8.5f}")
    difference = max(abs(ours - theirs) for ours, theirs in zip(losses, plain, strict=True))
    print(f"no alarm; the losses differ by at most {difference:.1e}")
    if difference > 1e-3:
        raise SystemExit("that is more than rounding explains")


if __name__ == "__main__":
    main()
