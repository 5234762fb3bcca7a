"""A converted Poseidon on PDEgym's files, against the steps of upstream's loader around the bare network."""

import jax
import numpy as np
import pytest
from helpers import DATA
from layouts import normal, pdegym

from jaxretro import InputError, Trajectory, open_data, rollout
from jaxretro.converters import convert
from jaxretro.core.observation import Observation

CHECKPOINT = DATA / "poseidon/released_like"
MEAN, STD = np.float32([[[[0.8, 0, 0, 0]]], [[[0.31, 0.391, 0.356, 0.185]]]])


def test_the_channels_that_an_incompressible_flow_lacks(tmp_path, one_device):
    values = normal(1, 5, 2, 64, 64)
    path = pdegym(tmp_path / "NS-SL.nc", velocity=values)
    sim, raw = convert(CHECKPOINT, data=path, lead_time=0.1), convert(CHECKPOINT, lead_time=0.1)
    assert (sim.names, sim.time_stride) == (("velocity_x", "velocity_y"), 2)
    state = (np.stack([np.ones((64, 64)), values[0, 0, 0].T, values[0, 0, 1].T, np.zeros((64, 64))], -1) - MEAN) / STD
    expected = []
    for _ in range(2):
        state = np.array(rollout(raw, Trajectory(state[None]), 1)[0, 0])
        state[..., 3] = 0  # upstream's pixel mask; the density goes on as it was forecast
        expected.append((state * STD + MEAN)[..., 1:3])
    data = open_data(path)
    np.testing.assert_allclose(rollout(sim, data[0][:1], 2)[0], expected, atol=1e-5)

    adapted = sim.adapt(data, jax.random.key(0))
    assert [each.held for each in adapted.config.absent] == [True, True]
    window = Observation(data[0][:3:2].fields[None], None, np.zeros((1, 2), bool))
    predict = jax.jit(lambda sim, window: sim.predict(window, None, jax.random.split(jax.random.key(0), 1), False))
    np.testing.assert_allclose(predict(adapted, window).forecast[0, 0, 0] * STD[..., 1:3], expected[0], atol=1e-5)


def test_scales_and_refusals(tmp_path):
    gas = pdegym(tmp_path / "CE-RPUI.nc", data=normal(1, 2, 5, 4, 4))
    pressure = convert(CHECKPOINT, data=gas).binding.channels[3]
    assert (pressure.name, pressure.mean, pressure.std) == ("pressure", 1.33, 0.185)
    with pytest.raises(InputError, match="whole number of CE-RPUI's frames"):
        convert(CHECKPOINT, data=gas, lead_time=0.07)
    with pytest.raises(InputError, match="takes 4 channels, but those of ACE are u"):
        convert(CHECKPOINT, data=pdegym(tmp_path / "ACE.nc", solution=normal(1, 2, 4, 4)))
