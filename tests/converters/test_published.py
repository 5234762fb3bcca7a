"""Checkpoints as people have them: under any name, from the hub, or trained on their own system already."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest
import torch
import yaml
from helpers import DATA, edited_config, relative_error, seeded
from safetensors.torch import save_file
from typer.testing import CliRunner

import jaxretro
from jaxretro import Binding, Channel, InputError, Trajectory
from jaxretro.cli.commands import app
from jaxretro.cli.inspection import inspect_path
from jaxretro.converters import convert
from jaxretro.core.weights import named_arrays

WALRUS, POSEIDON, LOLA = DATA / "walrus/periodic_2d", DATA / "poseidon/resampled", DATA / "lola/variants/pixels_half"
CONFIG, COMMIT = "extended_config.yaml", "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture
def weights_read(monkeypatch):
    """Converting gives the file that it would read and its keys, with no model built."""

    class Found(list):
        """Unlike a list, it takes a `hub_commit`."""

    for family in ("walrus", "poseidon", "lola"):
        monkeypatch.setattr(f"jaxretro.converters.{family}.blank", lambda *_: None)
        monkeypatch.setattr(
            f"jaxretro.converters.{family}.filled",
            lambda _, files: Found((path, set(state)) for path, (_, state) in files.items()),
        )


def place(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, path)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.mark.parametrize(
    ("weights", "config", "sources"),
    [
        ("coalesced.pth", CONFIG, [""]),
        ("walrus_step200.pt", "config.yaml", [""]),
        ("checkpoints/walrus.pt", f"configs/{CONFIG}", ["", "checkpoints"]),
        ("checkpoints/coalesced.pth", CONFIG, ["", "checkpoints"]),
        ("checkpoints/step_5/coalesced.pth", CONFIG, ["", "checkpoints/step_5"]),
        ("checkpoints/named/step_5/full_checkpoint.pt", CONFIG, ["checkpoints/named"]),
    ],
)
def test_upstreams_layouts(weights_read, tmp_path, weights, config, sources):
    place(WALRUS / "walrus.pt", tmp_path / weights)
    place(WALRUS / CONFIG, tmp_path / config)
    (tmp_path / weights).with_name("metadata.pt").touch()
    for source in (weights, *sources):
        assert convert(tmp_path / source)[0][0] == tmp_path / weights


@pytest.mark.parametrize("prefix", ["", "app.model."])
def test_a_lone_safetensors_file(weights_read, tmp_path, prefix):
    state = torch.load(WALRUS / "walrus.pt")["app"]["model"]
    save_file({prefix + key: tensor.contiguous() for key, tensor in state.items()}, tmp_path / "tuned.safetensors")
    with pytest.raises(InputError, match="--config"):
        convert(tmp_path)
    assert convert(tmp_path, config=WALRUS / CONFIG) == [(tmp_path / "tuned.safetensors", set(state))]
    (tmp_path / "other.pt").touch()
    with pytest.raises(InputError, match=r"other.pt, tuned.safetensors; name the one"):
        convert(tmp_path, config=WALRUS)


def test_other_families_weights_and_configs(weights_read, tmp_path):
    for step in (9, 10):
        shutil.copytree(POSEIDON, tmp_path / f"run/checkpoint-{step}")
    assert convert(tmp_path / "run")[0][0].parent.name == "checkpoint-10"
    for weights, config in [(POSEIDON / "model.safetensors", "config.json"), (LOLA / "state.pth", "config.yaml")]:
        moved = place(weights, tmp_path / weights.stem / f"mine{weights.suffix}")
        assert convert(moved.parent, config=weights.with_name(config))[0][0] == moved
    with pytest.raises(InputError, match="is not the config of"):
        convert(POSEIDON, config=DATA / "well/shear_flow/stats.yaml")


def test_a_fine_tune_from_the_hub_records_its_commit(walrus, tmp_path, monkeypatch):
    def download(repository, allow_patterns, revision):
        assert repository == "polymathic-ai/walrus_ft_CE-RM"
        if revision != "v2":
            raise OSError("404 Revision Not Found\nmore")
        for name, source in {CONFIG: CONFIG, "coalesced.pth": "walrus.pt"}.items():
            if name in allow_patterns:
                place(WALRUS / source, tmp_path / "snapshots" / COMMIT / name)
        return str(tmp_path / "snapshots" / COMMIT)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    command("convert", "polymathic-ai/walrus_ft_CE-RM", tmp_path / "out", "--revision", "v2")
    sim, recorded = jaxretro.load(tmp_path / "out"), f"polymathic-ai/walrus_ft_CE-RM@{COMMIT}"
    chex.assert_trees_all_equal(named_arrays(sim), named_arrays(walrus["periodic_2d"].sim))
    assert f"  From the hub: {recorded}" in inspect_path(tmp_path / "out", False)
    tuned = jaxretro.configure(sim, jitter=True).adapt(walrus["periodic_2d"].data, jax.random.key(0))
    assert tuned.hub_commit == recorded
    with pytest.raises(InputError, match=r"at revision v3 could not be downloaded: 404 Revision Not Found$"):
        convert("polymathic-ai/walrus_ft_CE-RM", revision="v3")
    with pytest.raises(InputError, match="only a hub id takes a revision"):
        convert(WALRUS, revision="v2")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": {"crop": 2}}, "unknown key dataset.crop"),
        ({"dataset": {"augment": ["log_fields"]}}, "log_fields"),
        ({"trajectory": {"skip": 2}}, "unknown key trajectory.skip"),
        ({"val_eval": {"context": 2, "overlap": 1}}, "val_eval.overlap 1.*--context"),
    ],
)
def test_lolas_keys_are_refused_by_name(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        convert(edited_config(LOLA, tmp_path / "run", changes, "config.yaml"))


def test_lola_forecasts_as_its_run_did(weights_read, monkeypatch, tmp_path):
    configs, autoencoder = [], DATA / "lola/rb_crps/run/autoencoder"
    monkeypatch.setattr("jaxretro.converters.lola.blank", lambda _, config, *__: configs.append(config))
    changes = {"val_eval": {"context": 2, "overlap": 2, "samples": 16, "sampling": {"algorithm": "ab", "steps": 8}}}
    run = edited_config(DATA / "lola/rb_diffusion/run", tmp_path / "run", changes, "config.yaml")
    convert(run, autoencoder=autoencoder)
    assert (configs[0].context, configs[0].diffusion.steps) == (2, 8)
    changes["val_eval"]["sampling"]["algorithm"] = "ddpm"
    with pytest.raises(InputError, match=r"val_eval.sampling.algorithm"):
        convert(edited_config(run, tmp_path / "other", changes, "config.yaml"), autoencoder=autoencoder)


def test_poseidons_unread_keys_are_named(weights_read, tmp_path, caplog):
    values = json.loads((POSEIDON / "config.json").read_text()) | {"encoder_stride": 32, "gating": 1}
    (tmp_path / "c.json").write_text(json.dumps(values | {"hidden_dropout_prob": 0.1}))
    convert(POSEIDON, config=tmp_path / "c.json")
    assert "nor does jaxretro: gating\n" in caplog.text
    assert "hidden_dropout_prob" in caplog.text


def test_a_trained_poseidon_is_taken_as_it_is(tmp_path):
    names, fields = ["b", "a"], np.float32([[[[[5, -2]]]]]) + 3 * seeded("trained", 1, 3, 32, 32, 2)
    jaxretro.write_well(tmp_path / "set", fields[..., ::-1], names=names[::-1], boundaries=["periodic", "periodic"])
    data = jaxretro.open_well(tmp_path / "set", "train")
    binding = jaxretro.standardising_binding(data, names=names)
    command("convert", POSEIDON, tmp_path / "out", "--channels", "b, a", "--data", tmp_path / "set")
    sim = jaxretro.load(tmp_path / "out").adapt(data, jax.random.key(0))
    assert sim.binding == binding

    mean, std = fields.mean((0, 1, 2, 3), keepdims=True), fields.std((0, 1, 2, 3), keepdims=True)
    wanted = jaxretro.rollout(convert(POSEIDON), Trajectory(((fields - mean) / std)[0, :1]), 1)
    assert relative_error((jaxretro.rollout(sim, data[0][:1], 1) - mean) / std, wanted) < 1e-5


def test_a_binding_from_a_file(tmp_path):
    values = {"channels": [{"name": "b", "std": 2}, {"name": "a", "transform": "log"}], "time_stride": 2}
    (tmp_path / "binding.yaml").write_text(yaml.safe_dump(values))
    command("convert", POSEIDON, tmp_path / "out", "--binding", tmp_path / "binding.yaml", "--predicts", "change")
    stored = json.loads((tmp_path / "out/model.json").read_text())
    assert (Binding(**stored["binding"]), stored["config"]["output"]) == (Binding(**values), "increment")
    with pytest.raises(InputError, match="together with --data"):
        command("convert", POSEIDON, tmp_path / "other", "--channels", "a,b")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (POSEIDON, {"binding": Binding(channels=[Channel(name="a")])}, "takes 2 channels and gives 2.*has 1"),
        (POSEIDON, {"binding": Binding(channels=[Channel(name="a")] * 2)}, "names a twice"),
        (POSEIDON, {"binding": ["a", "b"]}, "must be a Binding"),
        (POSEIDON, {"predicts": "change"}, "needs a binding"),
        (WALRUS, {"binding": Binding()}, "takes no binding"),
    ],
)
def test_a_binding_that_does_not_fit_is_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        convert(source, **options)
