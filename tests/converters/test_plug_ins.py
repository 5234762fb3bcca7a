"""Converting and exporting a family that another package offers. This module stands in for that package."""

import dataclasses
import json
from pathlib import Path

import chex
import jaxretro_convnet
import pytest
import torch
from helpers import DATA

import jaxretro
from jaxretro import Binding, Channel, InputError
from jaxretro.backbones.poseidon import Poseidon
from jaxretro.cli.commands import app
from jaxretro.converters import Converter, ExportPlan, WeightFile, convert, export
from jaxretro.converters.table import CONV, filled, layer
from jaxretro.converters.torch_file import read_state_dict
from jaxretro.layers.building import blank

TABLE = [*layer("0", "expand", CONV), *layer("2", "contract", CONV)]
BINDING = Binding(channels=(Channel(name="u"),))
POSEIDON = DATA / "poseidon/resampled"


class Net(jaxretro_convnet.ConvNet):
    pass


def convert_net(source, width=None):
    sim = blank(Net, NET.parse({"width": width or source.values["hidden"]}), BINDING, None)
    return filled(sim, {source.path: (TABLE, read_state_dict(source.path))})


def plan_net(sim, out):
    return ExportPlan(weights={"weights/net.pt": WeightFile(TABLE)}, configs={"net.json": {"hidden": sim.config.width}})


CONVERTER = Converter(
    recognises=lambda source: "hidden" in source.values or source.path.name == "bare.pt",
    convert=convert_net,
    options=["width"],
    configs=["net.json"],
)
NET = dataclasses.replace(
    jaxretro_convnet.FAMILY,
    name="net",
    simulator=Net,
    converter=f"{__name__}:CONVERTER",
    exporter=f"{__name__}:plan_net",
)


@pytest.fixture(autouse=True)
def entry_points(tmp_path, monkeypatch):
    (record := tmp_path / "site/nets-1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: nets\nVersion: 1.0\n")
    file = record / "entry_points.txt"
    file.write_text(f"[jaxretro.families]\nnet = {__name__}:NET\nconvnet = jaxretro_convnet:FAMILY\n")
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.chdir(tmp_path)
    return file


@pytest.fixture
def state():
    module = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3), torch.nn.GELU(), torch.nn.Conv2d(4, 1, 3))
    torch.save(module.state_dict(), "net.pt")
    return module.state_dict()


def test_it_converts_and_exports_in_the_commands(state):
    Path("net.json").write_text('{"hidden": 4}')
    for command in ("convert net.pt base", "export base out"):
        app(command.split(), standalone_mode=False)
    assert type(jaxretro.load("base")) is Net
    assert json.loads(Path("out/net.json").read_text()) == {"hidden": 4}
    chex.assert_trees_all_equal(torch.load("out/weights/net.pt"), dict(state))


@pytest.mark.usefixtures("state")
def test_it_has_options_of_its_own_and_may_do_without_a_config():
    Path("net.pt").rename("bare.pt")
    assert convert("bare.pt", width=4).config.width == 4
    with pytest.raises(InputError, match="family net, which takes no context"):
        convert("bare.pt", context=2)


@pytest.mark.usefixtures("state")
def test_a_config_that_looks_like_another_familys():
    Path("config.yaml").write_text("{hidden: 4, model: {_target_: nets.Net}, trainer: {epochs: 1}}")
    assert type(convert("net.pt")) is Net
    Path("config.yaml").write_text("{hidden: 4, skip_connections: true}")
    with pytest.raises(InputError, match="skip_connections is True"):
        convert("net.pt")
    app(["convert", "net.pt", "base", "--family", "net"], standalone_mode=False)
    assert type(jaxretro.load("base")) is Net


@pytest.mark.usefixtures("state")
def test_a_family_without_a_converter_or_an_exporter_is_refused():
    Path("config.yaml").write_text("width: 4")
    with pytest.raises(
        InputError, match=r"not the config of a family that converts: imported, lola, poseidon, walrus, net\."
    ):
        convert("net.pt")
    with pytest.raises(InputError, match="the family convnet has no converter"):
        convert("net.pt", family="convnet")
    with pytest.raises(InputError, match="family convnet, which has no exporter"):
        export(blank(jaxretro_convnet.ConvNet, NET.config(), BINDING, None), "out")


def test_a_broken_plug_in_stops_no_other_family(entry_points, monkeypatch, caplog):
    entry_points.write_text(f"{entry_points.read_text()}absent = no_such_package:FAMILY\n")
    monkeypatch.setitem(globals(), "CONVERTER", Converter(recognises=lambda source: 1 / 0, convert=convert_net))
    assert type(convert(POSEIDON)) is Poseidon
    assert "absent is passed over, since its package fails: ModuleNotFoundError" in caplog.text
    with pytest.raises(InputError, match="comes with none of"):
        convert(".")
    assert "net is passed over, since its package fails: ZeroDivisionError" in caplog.text


def test_a_plug_in_that_claims_everything_takes_nothing_from_a_built_in_family(monkeypatch):
    monkeypatch.setitem(globals(), "CONVERTER", Converter(recognises=lambda source: True, convert=convert_net))
    assert type(convert(POSEIDON)) is Poseidon
