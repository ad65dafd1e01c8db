"""DQN and PPO on the cart-pole. Their losses rise as they get better, since the returns grow."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

import guarded
from benchmarks.training.cartpole import CartPoles, mean_return
from benchmarks.training.loop import Loop, workload
from benchmarks.training.tasks import perceptron

_DISCOUNT = 0.98


@workload
def dqn(loop: Loop) -> Callable[[], float]:
    """Double DQN. The loss jumps each time that the target network is renewed."""
    steps, count, rows, renew_every = 2000, 16, 128, 20
    net, carts = perceptron(4, 64, 2), CartPoles(count, loop.random)
    compiled, target = loop.compile(net), copy.deepcopy(net)
    optimizer = loop.protect(torch.optim.Adam(net.parameters()), net)
    memory = torch.empty(steps, count, 10)  # seen, seen next, the action, whether the pole fell
    for step in range(steps):
        if step % renew_every == 0:
            target.load_state_dict(net.state_dict())
        with torch.no_grad():
            seen = carts.observe()
            explores = torch.rand(count, generator=loop.random) < max(0.1, 1 - 3 * step / steps)
            guesses = torch.randint(2, (count,), generator=loop.random)
            actions = torch.where(explores, guesses, net(seen).argmax(1))
            after, fell, _ = carts.step(actions)
            memory[step] = torch.column_stack([seen, after, actions, fell])
            picked = torch.randint((step + 1) * count, (rows,), generator=loop.random)
            seen, after, actions, fell = memory.flatten(0, 1)[picked].split([4, 4, 1, 1], 1)
            future = target(after).gather(1, net(after).argmax(1, keepdim=True))
            wanted = 1 + _DISCOUNT * (1 - fell) * future
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 2 - 2 * step / steps)
        loss = F.smooth_l1_loss(compiled(seen.contiguous()).gather(1, actions.long()), wanted)
        loop.step(optimizer, guarded.probe_loss(loss))
    return lambda: mean_return(net)


class ActorCritic(nn.Module):
    """Returns PPO's loss, which is negative where the critic is good."""

    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = perceptron(4, 64, 2), perceptron(4, 64, 1)

    def forward(
        self, seen: Tensor, actions: Tensor, before: Tensor, advantages: Tensor, returns: Tensor
    ) -> Tensor:
        """`before` is the log of each action's probability when it was taken."""
        logs = self.actor(seen).log_softmax(1)
        ratios = (logs.gather(1, actions) - before).exp()
        gain = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
        entropy = -(logs.exp() * logs).sum(1).mean()
        return 0.5 * F.mse_loss(self.critic(seen), returns) - gain - 0.01 * entropy


@torch.no_grad()
def _roll_out(model: ActorCritic, carts: CartPoles, steps: int, random: Generator) -> list[Tensor]:
    """The arguments of the model, with generalised advantage estimates."""
    taken, errors = [], []
    for _ in range(steps):
        seen = carts.observe()
        logs, values = model.actor(seen).log_softmax(1), model.critic(seen)
        actions = (torch.rand(len(seen), 1, generator=random) < logs[:, 1:].exp()).long()
        after, fell, ended = carts.step(actions[:, 0])
        # A reward of 0.1 keeps the critic's loss near the actor's.
        error = 0.1 + _DISCOUNT * ~fell[:, None] * model.critic(after) - values
        taken.append((seen, actions, logs.gather(1, actions), values))
        errors.append((error, ended[:, None]))
    estimates, estimate = [], torch.zeros(())
    for error, ended in reversed(errors):
        estimate = error + _DISCOUNT * 0.95 * ~ended * estimate
        estimates.append(estimate)
    seen, actions, before, values = map(torch.cat, zip(*taken, strict=True))
    advantages = torch.cat(estimates[::-1])
    normalised = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return [seen, actions, before, normalised, values + advantages]


@workload
def ppo(loop: Loop) -> Callable[[], float]:
    """Each rollout gives 16 steps: four epochs of four batches."""
    model, carts = ActorCritic(), CartPoles(16, loop.random)
    compiled = loop.compile(model)
    optimizer = loop.protect(torch.optim.Adam(model.parameters(), 5e-4), model)
    for _ in range(60):
        rollout = _roll_out(model, carts, 32, loop.random)
        for _ in range(4):
            for picked in torch.randperm(len(rollout[0]), generator=loop.random).chunk(4):
                loop.step(optimizer, compiled(*(part[picked] for part in rollout)))
    return lambda: mean_return(model.actor)
