"""Against upstream's recorded outputs, and its full-size key lists."""

import gzip
import itertools
import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import DATA, as_vector, relative_error

import jaxretro
from jaxretro import InputError
from jaxretro.backbones.poseidon import Poseidon, PoseidonConfig
from jaxretro.converters import convert
from jaxretro.converters.poseidon_config import scot_settings
from jaxretro.converters.poseidon_keys import poseidon_rows
from jaxretro.converters.table import their_tensors
from jaxretro.core.noise import NoiseConfig
from jaxretro.core.weights import count_parameters, named_arrays
from jaxretro.layers.building import blank
from jaxretro.layers.modulation import blank_branch

MANIFESTS = json.loads(gzip.decompress((DATA / "poseidon/manifests.json.gz").read_bytes()))


def case(name):
    expected = dict(np.load(DATA / "poseidon" / name / "expected.npz"))
    sim = convert(DATA / "poseidon" / name, lead_time=float(expected["lead_time"]))
    return sim.with_precision("highest"), expected


@jax.jit
def apply(network, states, lead_times):
    return network(states, network.tables(lead_times))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "poseidon/resampled", tmp_path / "poseidon")


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("unconditioned", ""), ("residual_masked", ""), ("resampled", ""), ("resampled", "_other_size")],
)
def test_one_application(name, suffix):
    sim, expected = case(name)
    output = apply(sim.network, expected[f"pixel_values{suffix}"], expected["time"])
    assert relative_error(output, expected[f"output{suffix}"]) < 1e-5


@pytest.mark.parametrize("name", ["released_like", "unconditioned", "residual_masked", "resampled"])
def test_rollout(name):
    sim, expected = case(name)
    sim = sim.with_precision("float32")  # as converted, which on a GPU too must be exact
    for state, frames in zip(expected["pixel_values"], expected["rollout"], strict=True):
        assert relative_error(jaxretro.rollout(sim, jaxretro.Trajectory(state[None]), steps=3), frames) < 1e-4


def test_output_loss_and_gradient_norms_of_the_released_layout():
    sim, expected = case("released_like")

    def relative_l1(sim):
        output, labels = apply(sim.network, expected["pixel_values"], expected["time"]), expected["labels"]
        groups = itertools.starmap(slice, itertools.pairwise([0, 1, 3, 4]))
        errors = [jnp.abs(output - labels)[..., group].mean() / np.abs(labels[..., group]).mean() for group in groups]
        return sum(errors) / 3, output

    (loss, output), gradients = jax.jit(jax.value_and_grad(relative_l1, has_aux=True))(sim)
    tensors = their_tensors(list(poseidon_rows(sim.config)), jax.device_get(named_arrays(gradients)))
    assert relative_error(output, expected["output"]) < 1e-5
    assert relative_error(loss, expected["loss"]) < 1e-5
    assert relative_error([np.linalg.norm(tensors[key]) for key in sorted(tensors)], expected["grad_norms"]) < 1e-4


@pytest.mark.parametrize("size", MANIFESTS)
def test_full_size_keys_shapes_and_counts(size):
    manifest = MANIFESTS[size]
    config = PoseidonConfig(**scot_settings(manifest["config"]))
    sim = blank(Poseidon, config, jaxretro.Binding(), None)
    shapes = {name: np.broadcast_to(np.float32(0), like.shape) for name, like in named_arrays(sim).items()}
    tensors = jax.eval_shape(lambda arrays: their_tensors(list(poseidon_rows(config)), arrays), shapes)
    assert {key: list(tensor.shape) for key, tensor in tensors.items()} == manifest["shapes"]
    assert count_parameters(sim)["backbone"] == manifest["parameters"]
    if size == "L":
        branches = [
            count_parameters(blank_branch(sim, NoiseConfig(blocks=blocks)))["new"] for blocks in ("encoder", "all")
        ]
        assert branches == [76_040_416, 152_072_416]


def test_every_tensor_survives_and_16_bit_weights_convert(folder, tmp_path):
    state = {key: x.to(torch.bfloat16) for key, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    safetensors.torch.save_file(state, folder / "half.safetensors")
    jaxretro.save(convert(folder / "half.safetensors"), tmp_path / "checkpoint")
    sim = jaxretro.load(tmp_path / "checkpoint")
    tensors = their_tensors(list(poseidon_rows(sim.config)), jax.device_get(named_arrays(sim)))
    np.testing.assert_equal(tensors, {key: tensor.float().numpy() for key, tensor in state.items()})


def test_a_hub_id_fetches_one_weight_file(monkeypatch):
    folder, asked = DATA / "poseidon/unconditioned", []

    def download(repository, allow_patterns):
        asked.append((repository, *allow_patterns))
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    np.testing.assert_array_equal(as_vector(convert("camlab-ethz/poseidon-t")), as_vector(convert(folder)))
    assert asked == [
        ("camlab-ethz/Poseidon-T", "config.json", name) for name in ("model.safetensors", "pytorch_model.bin")
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"residual_model": "resnet"}, "convnext"),
        ({"image_size": 100}, "multiple of 8"),
        ({"embed_dim": 3 * 2**14}, "wrong shapes"),
        ({"skip_connections": [1]}, "one entry per level"),
    ],
)
def test_configs_that_we_cannot_honour_are_refused(folder, changes, message):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    with pytest.raises(InputError, match=message):
        convert(folder)


def test_a_cut_download_is_refused(folder):
    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(InputError, match="cut short"):
        convert(folder)
