import gzip
import json
import os
import pickle
import shutil

import chex
import jax
import numpy as np
import pytest
import torch
from helpers import DATA, as_vector, edited_config

from jaxretro import Binding, InputError, load, save
from jaxretro.backbones.walrus import Walrus, WalrusConfig
from jaxretro.converters import convert
from jaxretro.converters.table import their_tensors
from jaxretro.converters.walrus_keys import walrus_rows
from jaxretro.core.noise import NoiseConfig
from jaxretro.core.weights import count_parameters, named_arrays
from jaxretro.layers.building import blank

MANIFESTS = json.loads(gzip.decompress((DATA / "walrus/manifests.json.gz").read_bytes()))


def stored(case):
    return torch.load(case.folder / "walrus.pt")["app"]["model"]


@pytest.fixture
def sharded(walrus, tmp_path):
    return shutil.copytree(walrus["wall_2d_dcp"].folder, tmp_path / "run") / "checkpoints/step_20"


@pytest.mark.parametrize("name", MANIFESTS)
def test_full_size_keys_shapes_and_counts(name):
    manifest = MANIFESTS[name]
    config = WalrusConfig(
        fields={"last": manifest["n_states"] - 1}, width=manifest["hidden_dim"], blocks=manifest["blocks"]
    )
    noise = NoiseConfig() if manifest["noise_parameters"] else None
    sim = blank(Walrus, config, Binding(), noise)
    tensors = jax.eval_shape(lambda arrays: their_tensors(list(walrus_rows(config, noise)), arrays), named_arrays(sim))
    assert {key: list(tensor.shape) for key, tensor in tensors.items()} == manifest["shapes"]
    counts = count_parameters(sim)
    assert (sum(counts.values()), counts["new"]) == (manifest["parameters"], manifest["noise_parameters"])


@pytest.mark.parametrize("name", ["crps_2d", "mixed_3d"])
def test_every_tensor_survives_converting_saving_and_loading(walrus, name, tmp_path):
    save(walrus[name].sim, tmp_path / "checkpoint")
    sim = load(tmp_path / "checkpoint")
    assert sim.config == walrus[name].sim.config
    tensors = their_tensors(list(walrus_rows(sim.config, sim.noise_config)), jax.device_get(named_arrays(sim)))
    chex.assert_trees_all_equal(tensors, {key: tensor.numpy() for key, tensor in stored(walrus[name]).items()})


def test_a_run_gives_its_latest_checkpoint_also_when_moved(walrus, tmp_path, monkeypatch):
    case, run = walrus["periodic_2d"], tmp_path / "run"
    monkeypatch.setattr("jaxretro.converters.torch_file._MAPPED_BYTES", 200_000)
    for step in (9, 10):
        (run / f"checkpoints/step_{step}").mkdir(parents=True)
        state = {f"module._orig_mod.{key}": tensor * (step - 9) for key, tensor in stored(case).items()}
        torch.save({"app": {"model": state, "optimizer": {}}}, run / f"checkpoints/step_{step}/full_checkpoint.pt")
    shutil.copy(case.folder / "extended_config.yaml", run)
    for source in (run, run / "checkpoints", run / "checkpoints/step_10/full_checkpoint.pt"):
        chex.assert_trees_all_equal(named_arrays(convert(source)), named_arrays(case.sim))
    (run / "checkpoints/last").symlink_to("/elsewhere/checkpoints/step_9")
    assert not as_vector(convert(run)).any()


def test_the_hub_id_fetches_the_config_and_the_weights(walrus, monkeypatch):
    def download(repository, allow_patterns):
        assert (repository, sorted(allow_patterns)) == ("polymathic-ai/walrus", ["extended_config.yaml", "walrus.pt"])
        return str(walrus["periodic_2d"].folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    chex.assert_trees_all_equal(named_arrays(convert("polymathic-ai/walrus")), named_arrays(walrus["periodic_2d"].sim))
    with pytest.raises(InputError, match="does not exist"):
        convert("runs/walrus")


def test_noise_in_some_blocks_only(walrus, tmp_path):
    folder = edited_config(walrus["crps_2d"].folder, tmp_path / "run", {"model": {"noise_blocks": [1]}})
    state = {key: x for key, x in stored(walrus["crps_2d"]).items() if not ("ada_zero" in key and "blocks.0" in key)}
    torch.save(state, folder / "walrus.pt")
    save(convert(folder), tmp_path / "checkpoint")
    some, every = (
        sim.network.time_noise(jax.numpy.ones((1, 32)))
        for sim in (load(tmp_path / "checkpoint"), walrus["crps_2d"].sim)
    )
    np.testing.assert_allclose(some, every.at[0].set(0), atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"hidden_dim": 2**20}}, "wrong shapes"),
        ({"model": {"processor_blocks": 3}}, "missing keys"),
        ({"model": {"_target_": "os.system"}}, "IsotropicModel"),
        ({"model": {"_target_": "walrus.models.IsotropicModelWithNoise"}}, "only the paper's noise"),
        ({"model": {"encoder": {"activation": {"_target_": "torch.nn.GELU"}}}}, "SiLU"),
        ({"model": {"hidden_dim": "${oc.env:HOME}"}}, "valid integer"),
        ({"trainer": {"revin": {"_target_": "MinMaxRevNormalization"}}}, "revin"),
        ({"data": {"module_parameters": {"global_field_transforms": {"density": "torch.abs"}}}}, "abs"),
    ],
)
def test_configs_that_we_cannot_honour_are_refused(walrus, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        convert(edited_config(walrus["periodic_2d"].folder, tmp_path / "run", changes))


def test_weights_without_their_config_and_options_of_another_family_are_refused(walrus, tmp_path):
    with pytest.raises(InputError, match=r"extended_config\.yaml"):
        convert(shutil.copy(walrus["periodic_2d"].folder / "walrus.pt", tmp_path))
    with pytest.raises(InputError, match="takes no autoencoder"):
        convert(walrus["periodic_2d"].folder, autoencoder=tmp_path)


def test_a_distributed_index_runs_no_code(sharded, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (sharded / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match="could run code"):
        convert(sharded)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "__1_0.distcp").unlink(), "__1_0.distcp is missing"),
        (lambda folder: os.truncate(folder / "__1_0.distcp", 1000), "truncated"),
        (lambda folder: os.truncate(folder / ".metadata", 1000), "not a distributed checkpoint's index"),
        (lambda folder: (folder / ".metadata").unlink(), "hidden file"),
    ],
)
def test_an_incomplete_distributed_checkpoint_is_refused(sharded, damage, message):
    damage(sharded)
    with pytest.raises(InputError, match=message):
        convert(sharded)
