"""The way back: `to_torch`, and the file that `export` writes, against JAX."""

import copy
import dataclasses
import functools
import inspect
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import relative_error, seeded
from torch import nn
from torch.utils.checkpoint import checkpoint

import jaxretro
from jaxretro import Binding, Channel, InputError, Trajectory
from jaxretro.converters import export, from_torch, to_torch
from jaxretro.converters.ensemble import _student, load
from jaxretro.core.calibration import Calibration, student
from jaxretro.core.weights import named_arrays, parameter_groups, with_arrays

pytestmark = pytest.mark.usefixtures("one_device")

CHANNELS = (
    Channel(name="v", mean=0.3, std=2, delta_mean=0.1, delta_std=0.4),
    Channel(name="rho", transform="log", mean=-0.2, std=0.5, delta_std=0.2),
)
BINDING = Binding(channels=CHANNELS, constants=(Channel(name="depth", mean=1, std=3),))
FRAMES, DEPTH = np.exp(seeded("frames", 3, 6, 4, 2)), seeded("depth", 6, 4, 1)
X, SCALARS, NOISE = (torch.tensor(seeded(*each)) for each in (("x", 3, 5, 6, 4), ("a", 3, 1), ("z", 3, 4)))
CALIBRATION = Calibration(
    channels=CHANNELS,
    members=8,
    trajectories=20,
    spread=((1.5, 0.2), (2.0, 0.8)),
    levels=(0.5, 0.9),
    widths=(((0.7, 0.8), (0.9, 1.0)), ((1.1, 1.2), (1.3, 1.4))),
    floor=(0.01, 0.02),
)


def trajectory(**more):
    return Trajectory(
        FRAMES, names=["v", "rho"], constant_fields=DEPTH, constant_names=["depth"], scalars={"a": 0.7}, **more
    )


class Awkward(nn.Module):
    """Tied, complex and BatchNorm weights; a norm that is called twice; and samples on three different axes."""

    def __init__(self, activation=torch.tanh, width=4):
        super().__init__()
        self.lift, self.norm = nn.Conv2d(5, width, 1), nn.BatchNorm2d(width)
        self.modes = nn.Parameter(torch.randn(width, 6, 3, dtype=torch.complex64))
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.token_norm, self.row_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.activation = nn.Conv2d(width, 2, 1), activation
        self.register_buffer("kept", torch.rand(6, 4) > 0.2)

    def forward(self, x, scalars):
        x = self.norm(self.lift(x)) + scalars[:, :, None, None]
        x = self.activation(self.norm(torch.fft.irfft2(torch.fft.rfft2(x) * self.modes)))
        tokens = self.token_norm(self.first(x.flatten(2).permute(2, 0, 1)))  # (token, batch, width)
        rows = tokens.unflatten(0, (6, 4)).transpose(1, 2).flatten(0, 1)  # ((row batch), column, width)
        x = self.row_norm(self.second(rows)).unflatten(0, (6, -1)).permute(1, 3, 0, 2)
        return self.project(x) * self.kept


def trained(sim):
    """With other weights than the module's, and noise that matters."""
    arrays = {name: x for name, x in named_arrays(sim).items() if name in parameter_groups(sim)}
    return with_arrays(sim, {name: x + 0.1 * seeded(name, *x.shape) for name, x in arrays.items()})


@functools.cache
def imported():
    torch.manual_seed(0)
    module = Awkward()
    module(X, SCALARS)  # moves the running statistics
    return from_torch(module, [trajectory()], 2, "scaled_change", BINDING, scalars=["a"])


@pytest.fixture(scope="module")
def sim():
    return trained(jaxretro.retrofit(imported(), key=jax.random.key(0), features=4))


@pytest.fixture(scope="module")
def ensemble(sim):
    return to_torch(sim, Awkward())


def forecast_of(ensemble, history=FRAMES, **options):
    return ensemble.rollout(history, 3, constants=DEPTH, scalars={"a": 0.7}, **options)


def test_a_calibrated_rollout_and_its_interval_are_jaxs(sim):
    sim, noise = sim.with_calibration(CALIBRATION), seeded("noise", 3, 5, 4)
    ensemble, ours = to_torch(sim, Awkward()), jaxretro.rollout(sim, trajectory(), 3, noise=noise)
    assert [(site.call, site.batch_axis, site.outer) for site in sim.config.sites][1:] == [
        (1, 0, 1),
        (0, 1, 1),
        (0, 0, 6),
    ]
    theirs = forecast_of(ensemble, noise=noise)
    assert relative_error(theirs.numpy(), ours) < 1e-5
    assert relative_error(ours[0], ours[1]) > 1e-2
    for bound, wanted in zip(ensemble.interval(theirs), CALIBRATION.interval(ours, np.arange(1, 4)), strict=True):
        assert relative_error(bound.numpy(), wanted) < 3e-5
    with pytest.raises(ValueError, match=r"levels: \[0.5, 0.9\]"):
        ensemble.interval(theirs, 0.8)


@pytest.mark.parametrize(("members", "level"), [(2, 0.9), (3, 0.5), (16, 0.99), (1000, 0.9)])
def test_students_interval_needs_no_scipy(members, level):
    assert _student(members, level) == pytest.approx(student(members, level), rel=1e-4)


def test_a_calibration_for_other_ensembles_is_left_out(sim, caplog):
    ensemble = to_torch(sim.with_calibration(dataclasses.replace(CALIBRATION, symmetries=True)), Awkward())
    assert "calibration is left behind" in caplog.text
    with pytest.raises(ValueError, match="not calibrated"):
        ensemble.interval(forecast_of(ensemble))


def test_solid_cells_are_jaxs(sim, ensemble):
    solid, noise = seeded("solid", 6, 4) > 1, seeded("noise", 3, 5, 4)
    ours = np.asarray(jaxretro.rollout(sim, trajectory(solid=solid), 3, noise=noise))
    theirs = forecast_of(ensemble, trajectory(solid=solid).fields, noise=noise).numpy()
    assert solid.any() and np.isnan(theirs[:, :, solid]).all()
    assert relative_error(theirs[:, :, ~solid], ours[:, :, ~solid]) < 1e-5


def test_a_history_is_taken_at_the_time_stride(sim):
    sim, noise = sim.with_binding(dataclasses.replace(BINDING, time_stride=2)), seeded("noise", 3, 5, 4)
    strided = forecast_of(to_torch(sim, Awkward()), noise=noise)
    assert relative_error(strided.numpy(), jaxretro.rollout(sim, trajectory(), 3, noise=noise)) < 1e-5


def test_a_deterministic_model_has_one_member_and_takes_no_noise():
    sim = trained(imported())
    ensemble = to_torch(sim, Awkward())
    assert relative_error(forecast_of(ensemble).numpy(), jaxretro.rollout(sim, trajectory(), 3)) < 1e-5
    with pytest.raises(ValueError, match="deterministic"):
        ensemble(X, SCALARS, noise=NOISE)
    with pytest.raises(ValueError, match="one member"):
        forecast_of(ensemble, members=2)


def test_the_module_and_the_generator_are_left_as_they_were(sim):
    module = Awkward()
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    ensemble = to_torch(sim, module)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and not ensemble.training and not module.norm._forward_hooks
    assert ensemble.network.first.weight is ensemble.network.second.weight


def test_noise_is_drawn_for_each_sample_as_the_seed_decides(ensemble):
    def drawn():
        torch.manual_seed(1)
        return ensemble(X[:1].expand(3, -1, -1, -1), SCALARS[:1].expand(3, -1))

    assert torch.equal(drawn(), drawn())
    assert relative_error(*drawn().detach().numpy()[:2]) > 1e-2


def test_calls_do_not_depend_on_earlier_failed_or_concurrent_ones(ensemble):
    wanted = ensemble(X, SCALARS, noise=NOISE)
    with pytest.raises(RuntimeError):
        ensemble(X[:, :, :5], SCALARS, noise=NOISE)  # fails between the norm's two calls
    with pytest.raises(ValueError, match=r"here \(3, 4\); got \(1, 4\)"):
        ensemble(X, SCALARS, noise=NOISE[:1])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda sign: ensemble(X, SCALARS, noise=sign * NOISE), [1, -1] * 8))
    torch.testing.assert_close(results[::2], [wanted] * 8)


def test_it_is_copied_saved_cast_and_trained_as_any_module(ensemble):
    wanted, other, file = ensemble(X, SCALARS, noise=NOISE), copy.deepcopy(ensemble), io.BytesIO()
    other(X, SCALARS).square().sum().backward()
    assert all(each.grad.abs().max() > 0 for each in other.parameters())
    torch.optim.SGD(other.parameters(), 0.01).step()
    assert not torch.allclose(other(X, SCALARS, noise=NOISE), wanted)
    torch.save(ensemble.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(other(X, SCALARS, noise=NOISE), wanted)
    torch.testing.assert_close(other.double()(X.double(), SCALARS.double(), noise=NOISE).float(), wanted)
    assert other.to("meta")(X.double().to("meta"), SCALARS.double().to("meta")).is_meta


def test_a_wrapped_module_in_another_precision_keeps_that(sim, ensemble):
    double = to_torch(sim, nn.DataParallel(Awkward().double()))
    torch.testing.assert_close(
        double(X.double(), SCALARS.double(), noise=NOISE).float(), ensemble(X, SCALARS, noise=NOISE)
    )


def test_recomputing_without_the_noise_is_refused(ensemble):
    other = copy.deepcopy(ensemble)
    other.network.forward = functools.partial(checkpoint, other.network.forward, use_reentrant=True)
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        other(X.clone().requires_grad_(), SCALARS).sum().backward()


def with_more():
    module = Awkward()
    module.extra = nn.Linear(1, 1)
    return module


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Conv2d(5, 2, 1), "Conv2d is not the network.*it lacks: .*it also has: weight"),
        (with_more, "it also has: extra.weight, extra.bias"),
        (lambda: Awkward(width=6), r"lift.weight is \(6, 5, 1, 1\) and not \(4, 5, 1, 1\)"),
        (lambda: Awkward(torch.sin), "weights fit, but its result differs"),
        (lambda: Awkward(torch.flatten), r"on an input of shape \(2, 5, 6, 4\)"),
        (lambda: Awkward().state_dict(), "not a OrderedDict"),
    ],
)
def test_another_module_is_refused(sim, make, cause):
    with pytest.raises(InputError, match=cause):
        to_torch(sim, make())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"history": FRAMES[:1]}, "2 or more frames"),
        ({"history": np.moveaxis(FRAMES, -1, 1)}, "with v, rho last"),
        ({"history": -FRAMES}, "logarithm"),
        ({"constants": None}, "with depth last"),
        ({"scalars": {"b": 1}}, "lacks a"),
        ({"noise": np.zeros((2, 5, 4))}, "each of its steps"),
    ],
)
def test_a_rollout_names_what_is_wrong(ensemble, changes, cause):
    with pytest.raises(ValueError, match=cause):
        ensemble.rollout(**{"history": FRAMES, "steps": 3, "constants": DEPTH, "scalars": {"a": 1}} | changes)


def test_an_export_runs_with_torch_alone(sim, ensemble, tmp_path):
    jaxretro.save(sim, tmp_path / "sim")
    export(tmp_path / "sim", tmp_path / "out")
    assert torch.equal(load(Awkward(), tmp_path / "out")(X, SCALARS, noise=NOISE), ensemble(X, SCALARS, noise=NOISE))
    Awkward().load_state_dict(safetensors.torch.load_file(tmp_path / "out/model.safetensors"))
    script = f"""
import sys
sys.modules.update(jax=None, jaxretro=None, scipy=None)
import torch
from torch import nn
from ensemble import load
{inspect.getsource(Awkward)}
print(load(Awkward())(torch.ones(1, 5, 6, 4), torch.ones(1, 1), noise=torch.ones(1, 4)).sum().item())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "out")
    wanted = ensemble(torch.ones(1, 5, 6, 4), torch.ones(1, 1), noise=torch.ones(1, 4)).sum().item()
    assert float(printed) == pytest.approx(wanted, rel=1e-5)
    export(sim, tmp_path / "out", overwrite=True, without_noise=True)
    assert load(Awkward(), tmp_path / "out").noise_features == 0
