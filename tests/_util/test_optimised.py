"""Results under the compiler settings that users get. The other tests take those only with `TEST_AS_USER=1`."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import relative_error, seeded

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np

jnp.ones(3).sum().block_until_ready()  # XLA has now read its flags
import jaxretro

class Mixing(jaxretro.Simulator):
    def encode(self, history):
        return None, history.fields

    def advance(self, context, state, noise):
        mixed = (state[:, :, None] * jnp.tanh(state)[:, None]).sum(-1) / 4
        return state, jnp.moveaxis(mixed[:, :, :4], 2, -1)

fields, names = np.load("fields.npy"), list("abcd")
binding = jaxretro.Binding(channels=[jaxretro.Channel(name=name) for name in names])
sim = Mixing(binding, history_length=6, frames_per_call=6, window_length=12)

def forecast(fields):
    return jaxretro.rollout(sim, jaxretro.Trajectory(fields, names=names), steps=6)[0]

np.savez("forecasts.npz", alone=forecast(fields), jitted=jax.jit(forecast)(fields))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimised")
    np.save(folder / "fields.npy", seeded("fields", 6, 128, 128, 4))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_D", "XLA_FLAGS"))}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=folder, env=environment, check=True)
    return folder


@pytest.mark.parametrize("way", ["alone", "jitted"])
def test_a_models_sum_of_a_large_broadcast_product_is_right(folder, way):
    fields = np.load(folder / "fields.npy")
    expected = np.einsum("txyc,sxyc->txys", fields, np.tanh(fields[:4])) / 4
    assert relative_error(np.load(folder / "forecasts.npz")[way], expected) < 1e-6
