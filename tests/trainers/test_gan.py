"""A WGAN with two optimizers and a gradient penalty, set up as docs/optimizers.md says."""

import copy

import pytest
import scenario
import torch
from scenario import BAD_BATCH, BAD_LAYER, SAVED, STEPS, Tempered
from support import compiled, source_of
from torch import nn

import guarded


class Gan:
    def __init__(self, guard=True):
        torch.manual_seed(0)
        self.generator = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), Tempered())
        self.critic = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        models = self.generator, self.critic
        self.optimizers = [torch.optim.Adam(m.parameters(), 0.01, eps=1e-3) for m in models]
        self.generate, self.judge = map(compiled, models) if guard else models
        if guard:
            pairs = zip(self.optimizers, models, strict=True)
            self.optimizers = [guarded.protect(o, model=model) for o, model in pairs]
        self.parts = [*models, *self.optimizers]

    def penalty(self, real, fake):
        mixed = torch.lerp(real, fake, 0.5).requires_grad_()
        (slopes,) = torch.autograd.grad(self.critic(mixed).sum(), mixed, create_graph=True)
        lengths = slopes.square().sum(1).sqrt()
        return (lengths - 1).square().mean()

    def train_critic(self, real, noise):
        self.optimizers[1].zero_grad()
        fake = self.generate(noise).detach()
        loss = self.judge(fake).mean() - self.judge(real).mean() + 10 * self.penalty(real, fake)
        loss.backward()
        self.optimizers[1].step()

    def train_generator(self, noise):
        self.optimizers[0].zero_grad()
        (-self.judge(self.generate(noise)).mean()).backward()
        self.optimizers[0].step()

    def train(self, steps, has_faults=True):
        for step in steps:
            data = torch.randn(4, 10, generator=torch.Generator().manual_seed(step))
            real, noise = data[:, :8].clone(), data[:, 8:].clone()
            if has_faults and step == BAD_BATCH:
                real[2, 0] = torch.nan
            scenario.before_step(self.generator, step, has_faults)
            if has_faults or step not in (BAD_BATCH, BAD_LAYER):
                self.train_critic(real, noise)
            if has_faults or step != BAD_LAYER:
                self.train_generator(noise)

    def weights(self):
        return scenario.weights(self.generator), scenario.weights(self.critic)


def test_each_optimizer_skips_its_own_bad_steps_and_the_run_resumes(delivery):
    gan, stock = Gan(), Gan(guard=False)
    with scenario.skipped_steps() as faults:
        gan.train(range(SAVED))
        guarded.check()
        saved = copy.deepcopy([part.state_dict() for part in gan.parts])
        gan.train(range(SAVED, STEPS))
        guarded.check()
    stock.train(range(STEPS), has_faults=False)
    torch.testing.assert_close(gan.weights(), stock.weights())
    assert [optimizer.stats.skipped for optimizer in gan.optimizers] == [1, 2]
    assert (faults[0].step, faults[0].phase) == (BAD_BATCH, "input"), faults
    generators, critics = (optimizer.last_fault for optimizer in gan.optimizers)
    assert (critics.step, generators.step, generators.module) == (BAD_LAYER, BAD_LAYER, "2"), faults
    assert source_of(generators) == scenario.LINE

    resumed = Gan()
    for part, state in zip(resumed.parts, saved, strict=True):
        part.load_state_dict(state)
    resumed.train(range(SAVED, STEPS))
    torch.testing.assert_close(resumed.weights(), gan.weights())


def test_a_fault_in_the_eager_penalty_is_skipped_and_anomaly_mode_finds_its_line():
    gan = Gan()
    nn.init.zeros_(gan.critic[2].weight)  # a flat critic, and the root of 0 has no derivative
    before, data = gan.weights(), (torch.randn(4, 8), torch.randn(4, 2))
    gan.train_critic(*data)
    assert gan.optimizers[1].stats.skipped == 1
    torch.testing.assert_close(gan.weights(), before, rtol=0, atol=0)
    with pytest.raises(guarded.NonFiniteError) as caught, guarded.detect_anomaly():
        gan.train_critic(*data)
    assert source_of(caught.value.fault) == "lengths = slopes.square().sum(1).sqrt()"


def test_torch_itself_refuses_a_penalty_through_the_compiled_critic():
    gan = Gan()
    gan.critic = gan.judge
    with pytest.raises(RuntimeError, match=r"double backward|create_graph=False"):
        gan.train([0])
