import gzip
import json
import shutil

import chex
import jax
import numpy as np
import pytest
import torch
import yaml
from helpers import DATA

import jaxretro
from jaxretro import InputError, Trajectory
from jaxretro.converters import convert
from jaxretro.converters.lola_keys import autoencoder_rows, emulator_rows
from jaxretro.converters.table import their_tensors
from jaxretro.core.weights import count_parameters, named_arrays

MANIFESTS = json.loads(gzip.decompress((DATA / "lola/manifests.json.gz").read_bytes()))


@pytest.fixture
def run(tmp_path, probabilistic):
    return shutil.copytree(probabilistic.run, tmp_path / "run")


def edit_config(run, section, **values):
    config = yaml.safe_load((run / "config.yaml").read_text())
    (config[section] if section else config).update(values)
    (run / "config.yaml").write_text(yaml.safe_dump(config))


def edit_state(run, edit):
    torch.save(edit(torch.load(run / "state.pth")), run / "state.pth")


def assert_same(sim, other):
    assert jax.tree.structure(sim.with_precision("highest")) == jax.tree.structure(other)
    chex.assert_trees_all_equal(named_arrays(sim), named_arrays(other))


def test_the_tables_give_every_tensor_back_bit_for_bit(cases):
    for case in cases.values():
        sim = case.sim
        noise = sim.noise_embedding and sim.noise_embedding.config
        tables = {"": emulator_rows(sim.config, noise), "autoencoder": autoencoder_rows(sim.config.autoencoder)}
        for folder, rows in tables.items():
            ours = their_tensors(list(rows), jax.device_get(named_arrays(sim)))
            theirs = torch.load(case.run / folder / "state.pth")
            chex.assert_trees_all_equal(ours, {key: tensor.numpy() for key, tensor in theirs.items()})


def test_autoencoder_given_apart(run, tmp_path, probabilistic):
    apart = (run / "autoencoder").rename(tmp_path / "downloaded")
    (run / "autoencoder").symlink_to("/elsewhere/autoencoder_run")
    with pytest.raises(InputError, match=r"autoencoder_run.*--autoencoder"):
        convert(run)
    assert_same(convert(run, autoencoder=apart), probabilistic.sim)


def test_another_runs_autoencoder_is_refused(run, cases):
    with pytest.raises(InputError, match="latent channels are 4, and the run's 3"):
        convert(run, autoencoder=cases["euler_deterministic"].run / "autoencoder")
    edit_config(run / "autoencoder", "dataset", fields=["tracer", "pressure", "velocity_x", "velocity_y"])
    with pytest.raises(InputError, match="fields are tracer"):
        convert(run)


def test_an_autoencoder_of_the_same_shape_from_another_run_is_pointed_out(run, caplog):
    edit_config(run / "autoencoder", None, name="retrained")
    convert(run)
    assert "is the autoencoder retrained" in caplog.text


def test_a_training_checkpoint_with_wrapper_prefixes_and_a_windows_config(run, probabilistic):
    state = {f"module._orig_mod.{key}": tensor for key, tensor in torch.load(run / "state.pth").items()}
    torch.save({"model_state_dict": state, "epoch": 3}, run / "checkpoint.pth")
    (run / "state.pth").unlink()
    text = (run / "config.yaml").read_text().replace("dropout: 0.05", "dropout: 5e-2")
    (run / "config.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same(convert(run / "checkpoint.pth"), probabilistic.sim)


def test_the_simulator_does_not_follow_later_changes_to_the_file(run, probabilistic):
    sim = convert(run)
    with (run / "state.pth").open("r+b") as file:
        file.write(bytes((run / "state.pth").stat().st_size))
    assert_same(sim, probabilistic.sim)


KEY = "backbone.blocks.1.ffn.0.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state | {"backbone.extra": torch.zeros(1)}, "unknown keys: backbone.extra"),
        (lambda state: {key: state[key] for key in state if key != KEY}, f"missing keys: {KEY}"),
        (lambda state: state | {KEY: state[KEY].T}, f"{KEY} is 32x128 but should be 128x32"),
        (lambda state: state | {KEY: state[KEY] / 0}, f"{KEY} has non-finite"),
    ],
)
def test_a_bad_key_is_named(run, edit, message):
    edit_state(run, edit)
    with pytest.raises(InputError, match=message):
        convert(run)


def test_a_bad_autoencoder_key_is_named(run):
    edit_state(run / "autoencoder", lambda state: state | {"decoder.ascent.0.0.bias": torch.zeros(5)})
    with pytest.raises(InputError, match=r"autoencoder.state.pth.*decoder.ascent.0.0.bias is 5 but should be 12"):
        convert(run)


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("surrogate", {"window_size": 3}, "surrogate.window_size"),
        ("surrogate", {"arch": "unet"}, "surrogate.arch"),
        ("surrogate", {"novelty": 1}, "unknown key surrogate.novelty"),
        ("surrogate", {"hid_channels": 2**20}, "wrong shapes"),
        ("surrogate", {"attention_heads": 5}, "5 heads"),
        ("dataset", {"transform": {0: "sqrt"}}, "dataset.transform"),
        (None, {"denoiser": {"channels": 3, "masked": False}}, "denoiser.masked"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(run, section, values, message):
    edit_config(run, section, **values)
    with pytest.raises(InputError, match=message):
        convert(run)


def test_a_file_that_would_run_code_is_refused(run, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Payload()}, run / "state.pth")
    with pytest.raises(InputError, match="could run code"):
        convert(run)
    assert not (tmp_path / "ran").exists()


def test_a_cut_download_is_named(run):
    (run / "state.pth").write_bytes((run / "state.pth").read_bytes()[:100_000])
    with pytest.raises(InputError, match=r"state.pth is not a whole"):
        convert(run)


def write_full_size(folder, manifest, config):
    def tensor(key, shape):
        if key.endswith("eps"):
            return torch.tensor(1e-5)
        # One row, repeated: the file stays small, and converting still makes every weight.
        return (torch.randn(shape[-1]) / np.prod(shape[1:])).expand(shape)

    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    torch.save({key: tensor(key, shape) for key, shape in MANIFESTS[manifest]["shapes"].items()}, folder / "state.pth")
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    ("name", "emulator", "autoencoder", "counts"),
    [
        ("rb_crps", "vit_large_with_noise", "dcae_f32c16_large", (222_609_424, 17_970_176, 312_212_692)),
        ("euler_deterministic", "vit_large", "dcae_f32c16_large_euler_attention", (222_609_424, 0, 236_740_949)),
    ],
)
def test_the_papers_sizes_convert_and_roll_out(tmp_path, cases, name, emulator, autoencoder, counts):
    config = yaml.safe_load((cases[name].run / "config.yaml").read_text())
    config["dataset"]["param_names"] = ["rayleigh", "prandtl", "bc00", "bc01", "bc10", "bc11"]
    write_full_size(tmp_path, emulator, config | {"surrogate": MANIFESTS[emulator]["config"]})
    write_full_size(tmp_path / "autoencoder", autoencoder, {"ae": MANIFESTS[autoencoder]["config"]})
    sim = convert(tmp_path)
    assert tuple(count_parameters(sim).values()) == counts

    fields = np.random.default_rng(0).random((1, 64, 32, len(sim.names)))
    history = Trajectory(
        fields, names=sim.names, boundaries=["periodic", "wall"], scalars={"Rayleigh": 1e8, "Prandtl": 1}
    )
    forecast = jaxretro.rollout(sim, history, steps=2)
    assert forecast.shape == (1, 2, *fields.shape[1:])
    assert np.isfinite(forecast).all()
    if not sim.is_probabilistic:
        for blocks, size in [("all", 17_970_176), ("half", 9_022_464)]:
            retrofitted = jax.eval_shape(
                lambda sim, b=blocks: jaxretro.retrofit(sim, key=jax.random.key(0), blocks=b), sim
            )
            assert count_parameters(retrofitted)["new"] == size
