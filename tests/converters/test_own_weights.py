"""`convert --model`, on files as people save them, and The Well's baselines."""

import argparse
import collections
import json
import shutil
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from helpers import relative_error, seeded
from the_well.data import WellDataset
from the_well.data.data_formatter import DefaultChannelsFirstFormatter
from the_well.data.normalization import ZScoreNormalization
from torch import nn
from typer.testing import CliRunner

import jaxretro
from jaxretro import InputError, Trajectory
from jaxretro.checkpoint import describe
from jaxretro.cli.commands import app
from jaxretro.converters import convert, export, well_baselines
from jaxretro.converters.factory import make_module
from jaxretro.converters.saved_weights import load_into
from jaxretro.core.weights import named_arrays

pytestmark = pytest.mark.usefixtures("one_device")

CODE = """
from torch import nn

def small():
    return nn.Sequential(nn.Conv2d(5, 4, 1), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 2, 1))
"""


def small():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))


class Settings(dict):
    """As Lightning keeps its hyperparameters."""


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


SAVED = {
    "bare": lambda state: state,
    "wrapped": lambda state: under("_orig_mod.module.", state),
    "trainer": lambda state: {
        "model_state_dict": state,
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3, 2)}}},
        "args": argparse.Namespace(out=Path("runs"), rate=1e-3),
        "loss": np.float64(0.1),
        "history": collections.defaultdict(list, loss=[np.ones(2)]),
    },
    "lightning": lambda state: {
        "state_dict": under("net._orig_mod.", state) | {"mean": torch.ones(2)},
        "hyper_parameters": Settings(activation=nn.GELU),
    },
    "neuraloperator": lambda state: state | {"_metadata": {"non_linearity": nn.functional.gelu, "block": Settings}},
    "without counts": lambda state: {key: x for key, x in state.items() if "num_batches" not in key},
}


@pytest.mark.parametrize("way", SAVED)
def test_weights_are_found_however_they_were_saved(way, tmp_path):
    state, module = small().state_dict(), small()
    torch.save(SAVED[way](dict(state)), tmp_path / "weights.ckpt")
    load_into(module, tmp_path / "weights.ckpt")
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


def test_a_wrapper_takes_its_networks_weights_and_a_tie_needs_one_name(tmp_path):
    def tied():
        network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        network[1].weight = network[0].weight
        return network

    saved, wrapper = tied(), nn.ModuleDict({"inner": tied()})
    safetensors.torch.save_model(saved, tmp_path / "weights.safetensors")
    load_into(wrapper, tmp_path / "weights.safetensors")
    torch.testing.assert_close(wrapper.inner.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_of_two_sets_that_fit_one_must_be_named(tmp_path):
    averaged, module = small().state_dict(), small()
    torch.save({"model": small().state_dict(), "ema": under("module.", averaged)}, tmp_path / "weights.pt")
    with pytest.raises(InputError, match=r"several sets.*'ema', 'model'.*--key"):
        load_into(module, tmp_path / "weights.pt")
    load_into(module, tmp_path / "weights.pt", "ema")
    torch.testing.assert_close(module.state_dict(), averaged, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (small, "holds no state dict"),
        (lambda: small()[:2].state_dict(), "missing keys: 2.weight, 2.bias"),
        (lambda: small().append(nn.Linear(2, 2)).state_dict(), "unknown keys: 3.weight, 3.bias"),
        (lambda: small().state_dict() | {"0.bias": torch.ones(4)}, "0.bias is 4 but should be 3"),
        (lambda: {"kernel": torch.ones(1)}, "none of the module's weights.*the file has kernel"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(contents, cause, tmp_path):
    torch.save(contents(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match=cause):
        load_into(small(), tmp_path / "weights.pt")


def test_nothing_in_a_file_is_run(tmp_path):
    torch.save({"model": small().state_dict(), "extra": Toucher(tmp_path / "ran")}, tmp_path / "weights.pt")
    load_into(small(), tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()
    (tmp_path / "weights.pt").write_bytes((tmp_path / "weights.pt").read_bytes()[:-40])
    with pytest.raises(InputError, match="cut short"):
        load_into(small(), tmp_path / "weights.pt")


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("nets").mkdir()
    Path("nets/parts.py").write_text(CODE)
    Path("nets/my net.py").write_text("from parts import small\nassert __name__ != '__main__'")
    yield
    for name in ("nets", "nets.parts", "parts"):
        sys.modules.pop(name, None)


@pytest.mark.usefixtures("code")
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nets.parts", "package.module:factory"),
        ("nets.nowhere:small", "No module named 'nets.nowhere'"),
        ("nets/nowhere.py:small", "nets/nowhere.py does not exist"),
        ("nets.parts:large", "no attribute 'large'"),
        ("torch.nn:Conv2d", "takes no arguments"),
        ("builtins:dict", "gave a dict"),
    ],
)
def test_a_factory_that_gives_no_module_is_refused(name, cause):
    before = list(sys.path)
    with pytest.raises(InputError, match=cause):
        make_module(name)
    assert sys.path == before


@pytest.fixture(scope="module")
def well(tmp_path_factory):
    """With scales in `stats.yaml` that are not the data's own, and one below the_well's least."""
    folder = tmp_path_factory.mktemp("well") / "flow"
    fields, depth = seeded("fields", 6, 16, 16, 2) * [1e-5, 3] + [0, 1], seeded("depth", 16, 16, 1)
    data = [
        Trajectory(fields, names=["p", "T"], constant_fields=depth, constant_names=["depth"], boundaries="periodic")
    ]
    jaxretro.write_well(folder, {"train": data})
    statistics = yaml.safe_load((folder / "stats.yaml").read_text())
    statistics["mean"]["T"] = 0.5
    (folder / "stats.yaml").write_text(yaml.safe_dump(statistics))
    return folder


@pytest.mark.usefixtures("code")
def test_the_command_converts_and_an_export_converts_back(well):
    module = make_module("nets/my net.py:small").eval()
    torch.save(module.state_dict(), "weights.pt")
    options = ["--history", "2", "--predicts", "change", "--sites", "0=1, 2", "--channels", "T,p,depth"]
    result = CliRunner().invoke(
        app, ["convert", "weights.pt", "base", "--model", "nets.parts:small", "--data", str(well), *options]
    )
    assert result.exception is None
    sim = jaxretro.load("base")
    assert (sim.names, sim.history_length, sim.config.predicts) == (("T", "p"), 2, "change")
    assert [site.path for site in sim.config.sites] == ["0", "2"]
    chex.assert_trees_all_equal(sim.state_dict(), {key: x.numpy() for key, x in module.state_dict().items()})

    sim = jaxretro.retrofit(sim, key=jax.random.key(0), features=2, blocks=(1,))
    export(sim, "out")
    back = convert("out", model=module, data=well)
    assert describe(back) == describe(sim)
    chex.assert_trees_all_equal(named_arrays(back), named_arrays(sim))
    for options, cause in [
        ({"data": well, "history": 1}, "leave out history"),
        ({}, "--data"),
        ({"patch": 8}, "no patch"),
    ]:
        with pytest.raises(InputError, match=cause):
            convert("out", model=module, **options)
    with pytest.raises(InputError, match="--model package"):
        convert("weights.pt", data=well)


def baseline(folder, **changes):
    arguments = {"dim_in": 9, "dim_out": 2, "n_spatial_dims": 2, "spatial_resolution": (16, 16), "init_features": 2}
    module = well_baselines.well_class("UNetClassic")(**arguments | changes).eval()
    module.save_pretrained(folder)
    return module


def test_a_baseline_forecasts_as_the_wells_own_pipeline(well, tmp_path, monkeypatch):
    module, downloaded = baseline(tmp_path / "c0ffee"), shutil.copytree(well, tmp_path / "flow")
    (downloaded / "data/train").rename(downloaded / "data/test")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / "c0ffee")
    sim = convert("polymathic-ai/UNetClassic-flow", data=downloaded)
    assert sim.hub_commit == "polymathic-ai/UNetClassic-flow@c0ffee"
    theirs = WellDataset(
        str(well),
        n_steps_input=4,
        use_normalization=True,
        normalization_type=ZScoreNormalization,
        well_split_name="train",
        normalization_path="stats.yaml",
    )
    formatter = DefaultChannelsFirstFormatter(theirs.metadata)
    inputs, _ = formatter.process_input(torch.utils.data.default_collate([theirs[0]]))
    wanted = theirs.norm.denormalize_flattened(formatter.process_output_channel_last(module(*inputs)), "variable")
    ours = jaxretro.rollout(sim, jaxretro.open_data(well, "train")[0][:4], 1)[0]
    for channel in range(2):
        assert relative_error(ours[..., channel], wanted[..., channel].detach().numpy()) < 1e-5


def test_a_baseline_that_does_not_suit_is_refused(well, tmp_path, monkeypatch):
    baseline(tmp_path, dim_in=12, dim_out=3)
    with pytest.raises(InputError, match="--data"):
        convert(tmp_path)
    with pytest.raises(InputError, match=r"forecasts 3.*it has p, T and 1 constant"):
        convert(tmp_path, data=well)
    config = json.loads((tmp_path / "config.json").read_text()) | {"dim_in": 9, "dim_out": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"_target_": "os.getcwd"}))
    with pytest.raises(InputError, match="_target_"):
        convert(tmp_path, data=well)
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(well_baselines, "_version", lambda package: "2.0.0")
    for key, cause in [("model.fno_blocks.convs.bias", "needs neuraloperator 0.3.0.*has 2.0.0"), ("other", "--model")]:
        safetensors.torch.save_file({key: torch.ones(1)}, tmp_path / "model.safetensors")
        with pytest.raises(InputError, match=cause):
            convert(tmp_path, data=well)


class Fourier(nn.Module):
    """The_well's FNO in outline: its blocks multiply by `gain`, and a projection by `scale`."""

    def __init__(self, keeps_result, gain, scale):
        super().__init__()
        self.keeps_result, self.scale = keeps_result, scale
        self.model = nn.ModuleDict({"fno_blocks": nn.Conv1d(1, 1, 1, bias=False)})
        nn.init.constant_(self.model.fno_blocks.weight, gain)

    def forward(self, x):
        y = self.model.fno_blocks(x)
        return self.scale * (y if self.keeps_result else x)


@pytest.mark.parametrize(("scale", "trained_with", "release"), [(1, False, "1.1.0"), (1 / 3, True, "1.2.0")])
def test_fourier_blocks_must_run_as_they_did_in_training(scale, trained_with, release):
    data = [Trajectory(np.repeat(seeded("steady", 1, 8, 1), 2, axis=0), names=["u"])]
    given = data, jaxretro.Binding(channels=(jaxretro.Channel(name="u"),)), 1
    well_baselines._require_blocks_as_trained(Fourier(trained_with, 3, scale), *given)
    with pytest.raises(InputError, match=f"the_well=={release}"):
        well_baselines._require_blocks_as_trained(Fourier(not trained_with, 3, scale), *given)
