"""A family that another package offers."""

import dataclasses
import enum
import json
import tomllib
from functools import partial
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import xarray as xr
from flax import nnx
from helpers import Extrapolator, seeded
from jaxretro_convnet import FAMILY, ConvNet, ConvNetConfig

import jaxretro
from jaxretro.cli.commands import app
from jaxretro.core.weights import named_arrays, shapes_built_by
from jaxretro.layers.building import build
from jaxretro.training.run_folder import read_record

PLUGIN = Path(__file__).parents[2] / "examples/plugin"
DATA = [jaxretro.Trajectory(seeded("flow", 4, 8, 8, 1), names=["u"], boundaries="periodic")]
KEY = jax.random.key(0)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """What pip would write for the example. Gives the file of its entry points."""
    groups = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]["entry-points"]
    (record := tmp_path / "site/jaxretro_convnet-1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: jaxretro-convnet\nVersion: 1.0\n")
    lines = (f"[{group}]\n{name} = {target}\n" for group in groups for name, target in groups[group].items())
    (record / "entry_points.txt").write_text("".join(lines))
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.chdir(tmp_path)
    return record / "entry_points.txt"


@pytest.mark.usefixtures("installed", "one_device")
def test_it_works_in_the_commands_and_opens_without_like():
    arrays = {split: seeded(split, 2, 4, 8, 8, 1) for split in ("train", "test")}
    jaxretro.write_well("data", arrays, names=["u"], boundaries=["periodic"] * 2)
    Path("base.yaml").write_text("{family: convnet, data: data, model: {width: 4}, steps: 2, batch: 2}")
    for command in (
        "train base.yaml --out base",
        "retrofit base data --out ensemble --steps 2",
        "rollout ensemble data --out forecast.nc --members 2",
        "evaluate base ensemble --data data --out report --members 2 --perturbation 0",
    ):
        app(command.split(), standalone_mode=False)
    assert (read_record(Path("ensemble"))["batch"], read_record(Path("ensemble"))["noise_rate"]) == (8, 1e-2)

    jaxretro.save(jaxretro.load("ensemble"), "copy")
    sim = jaxretro.load("copy")
    assert (type(sim), sim.config) == (ConvNet, ConvNetConfig(width=4))
    chex.assert_trees_all_equal(named_arrays(sim), named_arrays(jaxretro.load("ensemble")))
    forecast = jaxretro.rollout(sim, jaxretro.open_well("data", "test")[0][:1], 3, members=2)
    assert forecast.std(axis=0).min() > 0
    with xr.open_dataset("forecast.nc") as file, xr.open_dataset("report/scores.nc") as scores:
        np.testing.assert_allclose(file["u"], forecast[..., 0], atol=1e-5)
        assert np.isfinite(scores["crps"].sel(model=["base", "ensemble"])).all()


def test_a_checkpoint_names_a_family_and_never_code(installed):
    jaxretro.save(build("convnet", {"width": 2}, DATA, KEY), "model")
    description = json.loads(Path("model/model.json").read_text())
    assert (description["family"], description["config"]) == ("convnet", {"width": 2})
    installed.write_text("")
    for name in ("convnet", "jaxretro_convnet:FAMILY"):
        Path("model/model.json").write_text(json.dumps(description | {"family": name}))
        with pytest.raises(jaxretro.InputError, match=r"model: there is no family .* install the package"):
            jaxretro.load("model")


def test_mistakes_in_a_family_or_its_settings_are_named(installed):
    with pytest.raises(jaxretro.InputError, match=r"unknown key widht \(did you mean width"):
        build("convnet", {"widht": 2}, DATA, KEY)
    with pytest.raises(jaxretro.InputError, match="frozen dataclass"):
        dataclasses.replace(FAMILY, config=dataclasses.make_dataclass("Mutable", ["width"]))
    with pytest.raises(jaxretro.InputError, match="a class of its own"):
        dataclasses.replace(FAMILY, name="twin")
    installed.write_text("[jaxretro.families]\nother = jaxretro_convnet:FAMILY\n")
    with pytest.raises(jaxretro.InputError, match="Family of that name"):
        build("other", {}, DATA, KEY)


@pytest.mark.usefixtures("installed")
def test_a_subclass_is_not_saved_as_its_parent():
    class Other(ConvNet):
        pass

    base = build("convnet", {"width": 2}, DATA, KEY)
    jaxretro.save(Other(base.config, base.binding, nnx.Rngs(0)), "model")
    with pytest.raises(jaxretro.InputError, match="like=model"):
        jaxretro.load("model")


@pytest.mark.usefixtures("installed")
def test_a_setting_outside_the_config_is_never_lost():
    sim = build("convnet", {"width": 2}, DATA, KEY)
    sim.expand.padding = "SAME"
    for use in (partial(jaxretro.save, sim, "model"), partial(jaxretro.train, sim, DATA, {"batch": 2}, out="run")):
        with pytest.raises(jaxretro.InputError, match=r"differs from its config in expand\.padding"):
            use()


def test_configuring_keeps_limits_and_refuses_to_reset_an_attribute(deterministic):
    sim = deterministic.sim.with_limits(remat="blocks")
    assert jaxretro.configure(sim, context=2).transformer.blocks.limits.remat == "blocks"
    sim.gain = 0.5
    with pytest.raises(jaxretro.InputError, match="differs from its config in gain"):
        jaxretro.configure(sim, context=2)


def test_a_constructor_may_draw_from_any_stream():
    shapes = shapes_built_by(
        lambda rngs: nnx.List([nnx.Dropout(0.1, rngs=rngs), nnx.Param(jax.random.normal(rngs(), 3))])
    )
    assert shapes[1].shape == (3,)


@pytest.mark.parametrize(
    "values", [(slice(1), slice(2)), tuple(enum.Enum("Mode", "a b")), [partial(nnx.elu, alpha=x) for x in (1, 2)]]
)
def test_like_must_have_the_same_setting_of_any_kind(values, tmp_path):
    saved, like = Extrapolator(), Extrapolator()
    saved.setting, like.setting = values
    jaxretro.save(saved, tmp_path / "model")
    with pytest.raises(jaxretro.InputError, match="its setting"):
        jaxretro.load(tmp_path / "model", like=like)
