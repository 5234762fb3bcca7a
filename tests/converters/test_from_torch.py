"""Whole PyTorch modules, imported."""

import dataclasses
import json
import random
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from helpers import as_vector, relative_error, seeded
from torch import nn
from torch.nn import functional as F

import jaxretro
from jaxretro._util.errors import InputError
from jaxretro.cli.commands import app
from jaxretro.converters import from_torch, to_torch
from jaxretro.converters.capture.modules import plain_copy
from jaxretro.converters.capture.sites import automatic_places, survey
from jaxretro.core.weights import count_parameters, named_arrays
from jaxretro.layers.building import build
from jaxretro.training.mesh import SAMPLES
from jaxretro.training.objectives import WindowLoss
from jaxretro.training.step import Trainer
from jaxretro.training.windows import TrainingWindows

KEY = jax.random.key(0)


def flows(grid):
    return [
        jaxretro.Trajectory(
            3 + 2 * seeded(f"flow {run}", 5, *grid, 2),
            names=["u", "v"],
            constant_fields=seeded("depth", *grid, 1),
            constant_names=["depth"],
            scalars={"Re": 1.0 + run},
        )
        for run in range(2)
    ]


DATA, LINE = flows((4, 4)), [jaxretro.Trajectory(seeded("line", 3, 4, 1), names=["u"])]


class ChannelNorm(nn.Module):
    """A user's own, whose name and sizes do not tell its axis."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4) + 0.5)

    def forward(self, x):
        return F.normalize(x, dim=-1) * self.weight


class UNet(nn.Module):
    """With statistics, dropout, a module that is called twice, and tied, complex, frozen and unused weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.dropout = nn.Conv2d(5, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout()
        self.mix, self.tied, self.own, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), ChannelNorm(), nn.Linear(1, 1)
        self.modes, self.last = nn.Parameter(torch.randn(4, 4, dtype=torch.cfloat)), nn.Conv2d(4, 2, 1)
        self.tied.weight = self.mix.weight
        self.last.bias.requires_grad_(False)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x, scalars):
        skip = self.dropout(self.norm(self.first(x)).relu_())
        coarse = self.own(self.mix(F.avg_pool2d(skip, 2).movedim(1, -1)) * scalars[:, None, None])
        spectrum = torch.einsum("bxyi,io->boxy", torch.fft.fft(self.tied(coarse), dim=1), self.modes)
        return self.last(self.norm(skip + F.interpolate(torch.fft.ifft(spectrum, dim=2).real, scale_factor=2)))


class Does(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.conv = function, nn.Conv1d(1, 1, 1)
        self.register_buffer("count", torch.zeros(1))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, self.conv(x))


@pytest.fixture(scope="module")
def sim():
    return from_torch(UNet(), DATA, history=2, predicts="change", scalars=["Re"])


@pytest.fixture(scope="module")
def ensemble(sim):
    return jaxretro.retrofit(sim, key=KEY)


@pytest.fixture(scope="module")
def saved(ensemble, tmp_path_factory):
    jaxretro.save(ensemble, folder := tmp_path_factory.mktemp("imported") / "checkpoint")
    return folder


def by_hand(module, binding, trajectory, steps):
    frames = [torch.tensor(np.asarray(x)).movedim(-1, 0) for x in binding.normalise(trajectory.fields)]
    depth = torch.tensor(np.asarray(binding.of_constants.normalise(trajectory.constant_fields))).movedim(-1, 0)
    for _ in range(steps):
        x, scalars = torch.cat([*frames[-2:], depth])[None], torch.tensor([[float(trajectory.scalars["Re"])]])
        frames.append(frames[-1] + module.eval()(x, scalars)[0].detach())
    return binding.denormalise(torch.stack(frames[-steps:]).movedim(1, -1).numpy())


@pytest.mark.usefixtures("one_device")
def test_a_rollout_is_the_modules_and_a_fresh_retrofit_starts_there(sim, saved):
    expected = by_hand(UNet(), sim.binding, DATA[1][:2], 2)
    assert relative_error(jaxretro.rollout(sim, DATA[1][:2], 2)[0], expected) < 1e-5
    members = jaxretro.rollout(jaxretro.load(saved), DATA[1][:2], 2, members=2, key=KEY)
    assert all(0 < relative_error(members[0], other) < 0.02 for other in (expected, members[1]))


def test_sites_are_the_norms_and_the_decoder_takes_no_noise_by_default(sim, ensemble, saved, capsys):
    found = [(site.path, site.call, site.axis, site.channels, site.in_decoder) for site in sim.config.sites]
    assert found == [("norm", 0, 1, 4, False), ("own", 0, 3, 4, False), ("norm", 1, 1, 4, True)]
    assert [site.heads is not None for site in ensemble.network.sites] == [True, True, False]
    app(["inspect", str(saved)], standalone_mode=False)
    printed = capsys.readouterr().out
    assert "Noise site 2: norm (call 2): 4 channels on axis 1, in the decoder" in printed
    assert "convolution" not in printed


def test_weights_keep_their_keys_and_only_those_that_pytorch_trains_are_trained(sim):
    theirs, ours = UNet().state_dict(), sim.state_dict()
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[key], theirs[key]) for key in theirs)
    assert ("mix.weight", "tied.weight") in [weight.keys for weight in sim.config.weights]
    everything = sum(each.numel() for each in UNet().parameters())
    assert count_parameters(sim)["backbone"] == everything - 2 - 2  # `unused`, and the last bias


def test_memory_settings_and_precision_change_no_gradient(ensemble):
    batch = TrainingWindows(ensemble, DATA).stack([0, 4])

    def gradient(sim, devices, **settings):
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]), (SAMPLES,))
        trainer = Trainer(sim, WindowLoss("crps", 2), jaxretro.TrainConfig(batch=2, **settings), mesh)
        parameters = {name: array for name, array in named_arrays(sim).items() if name in trainer.groups}
        return jax.jit(trainer.loss_and_gradients)(parameters, trainer.frozen, KEY, trainer.shard(batch))[1]

    plain = gradient(ensemble, 1)
    assert all(np.abs(each).max() > 0 for each in plain.values())
    lean = gradient(ensemble.with_limits(remat="blocks", member_chunk=1), 2, fsdp=True)
    assert np.linalg.norm(as_vector(lean) - as_vector(plain)) < 1e-5 * np.linalg.norm(as_vector(plain))


@pytest.mark.usefixtures("one_device")
def test_mixed_precision_rounds_only_the_inner_layers(sim):
    forecasts = [jaxretro.rollout(sim.with_precision(each), DATA[1][:2], 2) for each in ("mixed", "float32")]
    assert 1e-5 < relative_error(*forecasts) < 2e-2


@pytest.mark.usefixtures("one_device")
def test_trained_weights_are_captured_again_for_another_grid(ensemble):
    wider, blank = flows((6, 4)), UNet()
    with pytest.raises(InputError, match=r"6x4 grid.*trained=sim"):
        jaxretro.rollout(ensemble, wider[0][:2], 1, members=2, key=KEY)
    for tensor in blank.state_dict().values():
        tensor.zero_()
    again = from_torch(blank, wider, trained=ensemble)
    assert (again.config.grid, again.config.sites, again.binding) == ((6, 4), ensemble.config.sites, ensemble.binding)
    assert all(np.array_equal(again.state_dict()[key], array) for key, array in ensemble.state_dict().items())
    for noise_branch in (lambda sim: sim.noise_embedding, lambda sim: sim.network.sites):
        np.testing.assert_array_equal(as_vector(noise_branch(again)), as_vector(noise_branch(ensemble)))
    with pytest.raises(InputError, match=r"no weights that fit the module's conv.weight"):
        from_torch(Does(None), wider, trained=ensemble)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_wrappers_and_precisions_are_taken_off_a_copy(dtype):
    inner = nn.Sequential(torch.compile(nn.Conv1d(1, 2, 1)), nn.BatchNorm1d(2)).to(dtype)
    plain = plain_copy(nn.DataParallel(inner))
    assert [key for key, _ in plain.named_parameters()] == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert plain(torch.ones(1, 1, 4)).dtype == torch.float32
    assert (inner.training, plain.training, inner[1].running_mean.dtype) == (True, False, dtype)


def test_chosen_sites_follow_a_folded_batch_and_all_is_left_as_it_was():
    def forward(self, x):
        random.random(), np.random.rand()
        tokens = self.block(x.permute(2, 0, 1).flatten(0, 1).expand(-1, 3))  # (point batch) channel
        return tokens.sum(1).unflatten(0, (4, 1, -1)).permute(2, 1, 0)

    def generators():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    module = Does(forward, block=nn.Linear(3, 3)).requires_grad_(False)
    before = generators()
    with torch.inference_mode():
        sim = from_torch(module, LINE, predicts="scaled_change", sites=["bl*"])
    assert [dataclasses.astuple(site) for site in sim.config.sites] == [("block", 0, 1, 3, 0, 4, False)]
    assert count_parameters(sim)["backbone"] == 14
    assert generators() == before
    assert all(layer.training and not layer._forward_hooks for layer in module.modules())

    binding, frame = sim.binding, sim.binding.normalise(LINE[0].fields[:1])
    change = module(torch.tensor(np.asarray(frame)).mT).mT.numpy() * binding.channels[0].delta_std
    ours = binding.denormalise(jax.jit(sim.advance)(sim.conditions(LINE[0]), frame[None], None)[1][0])
    assert relative_error(ours, LINE[0].fields[:1] + change + binding.channels[0].delta_mean) < 1e-5


def test_without_norms_the_repeated_blocks_are_the_sites():
    blocks = [nn.Sequential(nn.Conv1d(4, 4, 1), nn.Tanh()) for _ in range(2)]
    sim = from_torch(nn.Sequential(nn.Conv1d(1, 4, 1), *blocks, nn.Conv1d(4, 1, 1)), LINE)
    assert [(site.path, site.axis) for site in sim.config.sites] == [("0", 1), ("1", 1), ("2", 1)]


def test_sequentials_are_blocks_only_if_they_are_alike_and_no_stacks():
    def sites(*layers):
        module = nn.Sequential(*layers)
        return [path for path, _ in automatic_places(module, survey(module, (torch.randn(2, 1, 4),)))]

    def stack():
        return nn.Sequential(*(Does(lambda _, x: x) for _ in range(2)))

    def mlp(depth):
        return nn.Sequential(*(nn.Conv1d(1, 1, 1) for _ in range(depth)))

    assert sites(mlp(3), mlp(2)) == ["0.0", "0.1", "0.2", "1.0"]
    assert sites(stack(), stack(), mlp(1)) == ["0.0", "0.1", "1.0", "1.1"]


@pytest.mark.usefixtures("one_device")
def test_a_lone_layer_takes_noise_on_its_result():
    module, noise = nn.Conv1d(1, 1, 1), seeded("noise", 1, 2, 32)
    sim = jaxretro.retrofit(from_torch(module, LINE), key=KEY)
    assert list(map(str, sim.config.sites)) == ["the module's result: 1 channels on axis 1"]
    ours = jaxretro.rollout(sim, LINE[0], 1, noise=noise)
    assert relative_error(to_torch(sim, module).rollout(LINE[0].fields, 1, noise=noise), ours) < 1e-5
    assert relative_error(*ours) > 1e-4


def test_closures_caches_and_values_read_from_buffers_import_and_return():
    class Casual(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.twin, self.norm = nn.Conv1d(1, 1, 1), nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1)
            self.twin.weight.data, self.dt = self.conv.weight.data, nn.Buffer(torch.tensor(0.5))
            self.stem = lambda x, conv=self.conv: self.norm(conv(x))
            self.features = features = {}
            self.conv.register_forward_hook(lambda _, x, y: features.update(conv=y))

        def forward(self, x):
            if not hasattr(self, "waves"):
                self.register_buffer("waves", torch.arange(4.0))
            y = self.twin(self.stem(x)) + self.features["conv"] + self.waves
            return y * self.dt.item() + torch.from_numpy(np.sin(self.waves.numpy())) if self.dt > 0 else x

    module = Casual()
    sim = from_torch(module, LINE)
    assert count_parameters(sim)["backbone"] == 5
    to_torch(sim, module)(torch.ones(2, 1, 4))
    assert not module.features and module.norm.num_batches_tracked == 0


def test_a_module_that_reaches_itself_by_a_global_is_refused_unchanged(monkeypatch):
    module = Does(lambda _, x: globals()["MODEL"].norm(x), norm=nn.BatchNorm1d(1))
    monkeypatch.setitem(globals(), "MODEL", module)
    with pytest.raises(InputError, match="still uses the original's norm"):
        from_torch(module, LINE)
    assert module.norm.num_batches_tracked == 0


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, r"test_from_torch.py:\d+.*branches on its data"),
        (lambda self, x: x if self.count or self.asleep > 0 else -x, "branches on its data"),
        (lambda self, x: x * float(self.count) if torch.ones(2)[:1].add_(x[0, 0, 0]) else x, "branches on its data"),
        (lambda self, x: torch.from_numpy(np.sin(x.detach().numpy())), "NumPy on activations"),
        (lambda self, x: F.dropout(self.norm(x)) + torch.rand(1), r"norm \(BatchNorm1d\).*dropout.*random numbers"),
        (lambda self, x: x + self.count.add_(1), r"writes to its buffers or weights \(count\)"),
        (lambda self, x: x - x.mean(0), "mixes the samples"),
        (lambda self, x: x + random.random(), "another result at each call"),
        (lambda self, x: x + torch.compiler.is_exporting(), "differs from PyTorch"),
        (lambda self, x: x + self.asleep * torch.compiler.is_exporting(), "differs from PyTorch"),
        (lambda self, x: self.inner(x).lgamma(), r"(?s)digamma, in inner \(Does\).*lgamma, in the module's own"),
        (lambda self, x: x[..., 1:], r"must give a real tensor of \(2, 1, 4\), but gives \(2, 1, 3\)"),
        (lambda self, x: x @ x, r"fails on \(2, 1, 4\), which holds 1 frame of u"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_name(function, cause):
    parts = {"norm": nn.BatchNorm1d(1, track_running_stats=False), "asleep": nn.Parameter(torch.zeros(1))}
    with pytest.raises(InputError, match=cause):
        from_torch(Does(function, inner=Does(lambda _, x: x.digamma()), **parts), LINE)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"module": {}}, "build the module"),
        ({"data": np.zeros((2, 3))}, "must be trajectories"),
        ({"history": 4}, "needs 4 frames"),
        ({"predicts": "delta"}, "predicts is 'delta'"),
        ({"scalars": "Re"}, "lacks the scalars Re"),
        ({"sites": ["norm"]}, "names no module.*conv"),
        ({"sites": {"conv": 0}}, "holds no channels"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        from_torch(**{"module": Does(lambda _, x: x), "data": LINE} | arguments)


def test_it_has_no_settings_and_no_models_from_scratch(sim):
    with pytest.raises(InputError, match="import it again"):
        jaxretro.configure(sim, predicts="state")
    with pytest.raises(InputError, match=r"comes from jaxretro.converters.from_torch"):
        build("imported", {}, DATA, KEY)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("y: float32[1] = exec('1')", "no operation exec"),
        ("y: float32[1] = sin(print('run'))", "malformed"),
        ("import os", "expected `name"),
        ("y: float32[1] = sin(later)", "later is not defined"),
        ("y: float32[1] = sin(x)", r"it gives float32\[1, 5, 4, 4\]"),
        ("y: float32[99999, 999999] = full([99999, 999999], 0, 'float32')", "y cannot be"),
        ("y: float32[1, 5, 4, 4] = sin(x)", "does not fit"),
        ("y: float32[1, 5, 4, 4] = softmax(x, -1)", "counted from 0"),
        ("y: float32[()] = add(1.0, 2.0)", "reads no array"),
        ("y: float32[4] = sin(scale0)", "reads noise"),
        ("y: float32[1, 5, 4, 4] = modulate(x, 2, scale0, shift0)", "none of the noise sites"),
    ],
)
def test_a_damaged_graph_is_refused_and_nothing_in_it_runs(saved, tmp_path, capsys, line, cause):
    file = Path(shutil.copytree(saved, tmp_path / "copy"), "model.json")
    description = json.loads(file.read_text())
    description["config"]["graph"].append(line)
    file.write_text(json.dumps(description))
    with pytest.raises(InputError, match=cause):
        jaxretro.load(file.parent)
    assert not capsys.readouterr().out


def test_the_manuals_wrapper():
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text(encoding="utf-8")
    (wrapper,) = (
        code for code in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE) if "class" in code
    )

    class Theirs(nn.Linear):
        def forward(self, frames, reynolds):
            return {"next": super().forward(frames.mean(1)) * reynolds[:, None, None, None]}

    data = [jaxretro.Trajectory(each.fields, names=each.names, scalars={"Reynolds": 100}) for each in DATA]
    exec(wrapper, scope := {"model": Theirs(2, 2), "data": data, "from_torch": from_torch})
    assert (scope["sim"].history_length, scope["sim"].config.scalars) == (4, ("Reynolds",))
