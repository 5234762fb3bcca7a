import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Extrapolator, seeded

import jaxretro
from jaxretro import InputError, Trajectory
from jaxretro.core.cells import cell_weights
from jaxretro.core.scales import compute_statistics
from jaxretro.training.plan import make_plan

SOLID = np.arange(8) >= 5
CHEBYSHEV = (1 - np.cos(np.pi * (np.arange(8) + 0.5) / 8)) / 2


class Smoother(Extrapolator):
    """Cells read their neighbours, so what a solid one holds would reach the fluid."""

    predict = jaxretro.Simulator.predict

    def advance(self, context, state, noise):
        frame = 1 + (jnp.roll(state[:, 1:], 1, 2) + jnp.roll(state[:, 1:], -1, 2)) / 2
        return jnp.concatenate([state[:, 1:], frame], axis=1), frame


def coast(land=np.nan, **described):
    return Trajectory(np.where(SOLID[:, None], land, seeded("sea", 6, 8, 1)), names=["u"], **described)


def smoothed(frame, steps):
    for _ in range(steps):
        frame = np.where(SOLID[:, None], 0, frame)
        frame = 1 + (np.roll(frame, 1, 0) + np.roll(frame, -1, 0)) / 2
        yield np.where(SOLID[:, None], np.nan, frame)


@pytest.mark.parametrize("mask", [SOLID, ~SOLID])
def test_nan_on_either_side_of_a_mask_marks_solid_cells(mask):
    np.testing.assert_array_equal(coast(constant_fields=mask[:, None], constant_names=["mask"]).solid, SOLID)
    assert coast(0.0, constant_fields=mask[:, None], constant_names=["mask"]).solid is None


def test_nan_outside_solid_cells_is_refused():
    with pytest.raises(InputError, match="non-finite"):
        jaxretro.rollout(Smoother(), coast(solid=np.arange(8) >= 6), 1)


def test_statistics_and_coarser_grids_leave_solid_cells_out():
    depth = np.where(SOLID, np.nan, 3.0)[:, None]
    data = coast(1e30, solid=SOLID, constant_fields=depth, constant_names=["depth"])
    sea, statistics = seeded("sea", 6, 8, 1)[:, :5, 0], compute_statistics([data])
    assert statistics["mean"] == pytest.approx({"u": sea.mean(), "depth": 3}, rel=1e-5)
    assert statistics["std_delta"]["u"] == pytest.approx(np.diff(sea, axis=0).std(), rel=1e-5)
    coarse = data.resized([4])
    assert coarse.solid.tolist() == [False, False, False, True]
    np.testing.assert_allclose(coarse.fields[:, 1:, 0].T, [sea[:, 2:4].mean(1), sea[:, 4], [np.nan] * 6], rtol=1e-5)


def test_a_forecast_keeps_solid_cells_filled_and_gives_them_back_masked():
    data = coast(-999.0, solid=SOLID)
    forecast = jaxretro.rollout(Smoother(), data[:2], 3)
    np.testing.assert_allclose(forecast[0], list(smoothed(data.fields[1], 3)), rtol=1e-5)
    np.testing.assert_array_equal(Smoother().targets(data, 2, 3), data[2:5].fields)
    assert jaxretro.first_nonfinite(forecast, data.solid).tolist() == [0]


@pytest.mark.parametrize(("weighting", "sizes"), [(None, np.gradient(CHEBYSHEV)), ("equal", np.ones(8))])
def test_the_loss_weighs_fluid_cells_by_their_size_through_unrolled_steps(weighting, sizes):
    data = coast(solid=SOLID, coordinates={"z": CHEBYSHEV})
    plan = make_plan(Smoother(), [data], {"batch": 1, "unroll": 2, "weighting": weighting}, None)
    errors = np.abs(list(smoothed(data.fields[1], 2)) - data[2:4].fields)[:, :5, 0].mean(axis=0)
    loss = jax.jit(plan.loss)(plan.sim, plan.stages[-1].windows.stack([0]), jax.random.key(0)[None])
    assert loss[0] == pytest.approx(np.average(errors, weights=sizes[:5]), rel=1e-5)


def test_weights_are_areas_on_a_sphere_and_none_on_an_even_grid():
    axes = {"lat": np.linspace(90, -90, 37), "lon": np.arange(0, 360, 90, dtype=np.float32)}
    globe = Trajectory(np.zeros((1, 37, 4, 1)), coordinates=axes)
    tropics = cell_weights(globe)[np.abs(axes["lat"]) <= 25].sum() / (37 * 4)
    assert tropics == pytest.approx(np.sin(np.radians(27.5)), rel=1e-5)
    globe.dataset = dataclasses.replace(globe.dataset, attributes=(("lat", "units", "km"),))
    assert cell_weights(globe) is None
    far_away = (1e4 + 0.01 * np.arange(64)).astype(np.float32)
    assert cell_weights(Trajectory(np.zeros((1, 64, 1)), coordinates={"x": far_away})) is None
