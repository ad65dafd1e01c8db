"""Libraries that keep state of their own: a bad batch leaves no trace in it."""

import copy
import math

import pytest
import torch
from support import compiled
from torch import nn

import guarded
from guarded.testing import held_back

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:guarded")]


def train(build, has_bad_batches, compiles):
    """`build` gives the model, the loss for a batch, and the shape of one."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model, loss_of, shape = build()
    optimizer = guarded.protect(torch.optim.AdamW(model.parameters()), 1.0, model=model)
    forward = compiled(model) if compiles else model
    with held_back(2) as clock:
        for number, batch in enumerate(torch.randn(10, *shape)):
            is_after_a_bad_one = has_bad_batches and number in (3, 4, 8)
            for x in [batch * math.nan] * is_after_a_bad_one + [batch]:
                torch.manual_seed(number)
                optimizer.zero_grad()
                loss_of(forward, x).backward()
                optimizer.step()
                clock.tick()
        guarded.check()
    assert optimizer.stats.skipped == 3 * has_bad_batches
    return copy.deepcopy(model.state_dict())


def assert_no_trace(build, compiles):
    with_bad, without = (train(build, has_bad, compiles) for has_bad in (True, False))
    torch.testing.assert_close(with_bad, without, rtol=0, atol=0)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"codebook_size": 32}, {"codebook_size": 32768, "threshold_ema_dead_code": 2}],
    ids=["small", "large, with dead codes replaced"],
)
def test_a_vector_quantiser(options, compiles):
    library = pytest.importorskip("vector_quantize_pytorch")

    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode, self.decode = nn.Linear(8, 16), nn.Linear(16, 8)
            self.quantise = library.VectorQuantize(dim=16, **options)

        def forward(self, x):
            codes, _, commitment = self.quantise(self.encode(x))
            return (self.decode(codes) - x).square().mean() + commitment.sum()

    assert_no_trace(lambda: (Autoencoder(), lambda f, x: f(x), (4, 6, 8)), compiles)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiles", [False, True])
def test_quantisation_aware_training(compiles):
    from torch.ao import quantization

    def build():
        layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 1)
        model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
        model = quantization.fuse_modules_qat(model, [["1", "2", "3"]])
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(model, inplace=True)

        def loss_of(forward, x):
            return (forward(x) - x.mean()).square().mean()

        return model, loss_of, (8, 1, 4, 4)

    assert_no_trace(build, compiles)


def test_diffusion_with_its_average_in_a_step_hook():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1}
    model, noising = diffusers.UNet2DModel(8, 1, 1, **blocks, **sizes), diffusers.DDPMScheduler()
    average, forward = diffusers.EMAModel(model.parameters()), compiled(model)
    bare = torch.optim.RMSprop(model.parameters(), 1e-4)  # whose step is compiled
    optimizer = guarded.protect(bare, 1.0)
    optimizer.register_step_post_hook(lambda *_: average.step(model.parameters()))
    with held_back(2) as clock:
        for number, images in enumerate(torch.randn(8, 2, 1, 8, 8)):
            noise, times = torch.randn_like(images), torch.randint(1000, (2,))
            noisy = noising.add_noise(images * (math.nan if number == 4 else 1), noise, times)
            optimizer.zero_grad()
            (forward(noisy, times).sample - noise).square().mean().backward()
            optimizer.step()
            clock.tick()
        guarded.check()
    assert (optimizer.stats.skipped, optimizer.last_fault.phase) == (1, "input")
    assert all(weight.isfinite().all() for weight in average.shadow_params)
    assert average.optimization_step == 8
