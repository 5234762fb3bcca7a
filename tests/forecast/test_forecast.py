from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from flax import nnx
from helpers import Extrapolator, as_vector, random_walks, relative_error

from jaxretro import InputError, Modulation, Trajectory, retrofit, rollout, stream
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.forecast.netcdf import write_forecast

KEY = jax.random.key(1)


def like(trajectory, fields=None, **changes):
    described = {"names": trajectory.names, "boundaries": trajectory.boundaries, "scalars": trajectory.scalars}
    return Trajectory(trajectory.fields if fields is None else fields, **described | changes)


@pytest.fixture(scope="module")
def forecast(probabilistic):
    return rollout(probabilistic.sim, probabilistic.history, 10, members=4, key=KEY)


def test_a_member_is_the_same_in_any_ensemble(probabilistic, forecast):
    sim = probabilistic.sim
    np.testing.assert_array_equal(sim.draw_noise(KEY, 16)[:4], sim.draw_noise(KEY, 4))
    larger = rollout(sim, probabilistic.history, 10, members=16, key=KEY)
    assert relative_error(larger[:4], forecast) < 1e-5
    assert min(relative_error(larger[k], larger[0]) for k in range(1, 16)) > 1e-3


def test_each_call_and_key_draws_new_noise(probabilistic, forecast):
    noise = jnp.stack([probabilistic.sim.draw_noise(jax.random.fold_in(KEY, call), 4) for call in range(3)])
    assert relative_error(rollout(probabilistic.sim, probabilistic.history, 10, noise=noise), forecast) < 1e-5
    other = rollout(probabilistic.sim, probabilistic.history, 10, members=4, key=jax.random.key(2))
    assert relative_error(other, forecast) > 1e-3


def test_stream_gives_the_same_forecast(probabilistic, forecast):
    chunks = list(stream(probabilistic.sim, probabilistic.history, 10, members=4, key=KEY, chunk=3))
    assert [chunk.shape[1] for chunk in chunks] == [4, 4, 2]
    assert relative_error(np.concatenate(chunks, axis=1), forecast) < 1e-5


def test_stream_works_one_chunk_at_a_time():
    assert next(stream(Extrapolator(), random_walks()[0], 10**12)).shape == (1, 64, 6, 1)


def test_devices_and_chunks_of_members_and_frames_change_nothing(probabilistic, forecast):
    sim, devices = probabilistic.sim.with_limits(member_chunk=1, frame_chunk=4), jax.devices()[:3]
    spread = rollout(sim, probabilistic.history, 7, members=4, key=KEY, devices=devices)
    assert len(spread.devices()) == min(len(devices), 2)
    assert relative_error(spread, forecast[:, :7]) < 1e-5


def test_each_members_first_nonfinite_step_is_reported(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("jaxretro.forecast.sizing._CHUNK_FRAMES", 4)
    sim = retrofit(Extrapolator(), key=KEY)
    name = "modulation.heads.output.kernel"
    sim, trajectory = with_arrays(sim, {name: 1e6 * named_arrays(sim)[name]}), random_walks(grid=(4,))[0]
    trajectory.coordinates = {"x": np.arange(4)}
    write_forecast(sim, trajectory, tmp_path / "f.nc", start=2, steps=40, members=4, seed=0)
    written = xr.load_dataset(tmp_path / "f.nc")
    expected = (~np.isfinite(written["u"].values)).any(axis=2).argmax(axis=1) + 1
    assert expected.max() > 4  # past the first chunk
    np.testing.assert_array_equal(written["first_nonfinite_step"], expected)
    assert f"Member 3 has non-finite values, first at step {expected[3]}" in caplog.text


def test_rollout_composes_with_jit_vmap_and_grad(probabilistic):
    sim, trajectory = probabilistic.sim, probabilistic.data[0]
    histories = [trajectory[:1], trajectory[4:5]]

    def last(sim, history):
        return rollout(sim, history, 5, members=2, key=KEY)[:, -1]

    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *histories)
    assert relative_error(jax.jit(jax.vmap(last, (None, 0)))(sim, batch), [last(sim, h) for h in histories]) < 1e-5

    def energy(fields):
        return jnp.mean(last(sim, like(histories[1], fields)) ** 2)

    fields = histories[1].fields
    gradient = jax.grad(energy)(fields)
    nudge = 1e-2 * gradient / jnp.linalg.norm(gradient)
    assert relative_error((energy(fields + nudge) - energy(fields - nudge)) / 2, jnp.vdot(gradient, nudge)) < 2e-2


def test_a_rollouts_gradient_is_summed_over_devices():
    def energy(sim, devices):
        return jnp.mean(rollout(sim, random_walks()[0], 2, members=4, key=KEY, devices=devices) ** 2)

    sim = retrofit(Extrapolator(), key=KEY).with_precision("mixed")
    alone, shared = (jax.jit(jax.grad(partial(energy, devices=each)))(sim) for each in (None, jax.devices()))
    assert relative_error(as_vector(shared), as_vector(alone)) < 1e-2


def test_history_is_taken_from_the_end_at_the_time_stride():
    sim, trajectory = Extrapolator(time_stride=3), random_walks(frames=20)[0]
    only = Trajectory(trajectory.fields[[3, 6]], names=["u"])
    np.testing.assert_array_equal(rollout(sim, trajectory[:7], 2), rollout(Extrapolator(), only, 2))
    np.testing.assert_array_equal(sim.targets(trajectory, start=7, steps=4), trajectory.fields[[9, 12, 15, 18]])
    with pytest.raises(InputError, match="has 20 frames, but 5 steps"):
        sim.targets(trajectory, start=7, steps=5)
    with pytest.raises(InputError, match="has 3 frames, but 4 are needed"):
        rollout(sim, trajectory[:3], 1)


def test_fields_and_scalars_are_matched_by_name(probabilistic, forecast):
    history = probabilistic.history
    fields = np.concatenate([history.fields[..., ::-1], history.fields[..., :1]], axis=-1)
    scalars = {name.upper(): value for name, value in reversed(history.scalars.items())}
    shuffled = like(history, fields, names=[*history.names[::-1], "other"], scalars=scalars)
    np.testing.assert_array_equal(rollout(probabilistic.sim, shuffled, 10, members=4, key=KEY), forecast)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"names": None}, "no field names"),
        ({"names": ["tracer", "pressure", "velocity_x", "velocity_y"]}, "lacks the fields buoyancy"),
        ({"boundaries": None}, "no boundaries"),
        ({"scalars": {"Rayleigh": 1e8}}, "lacks the scalars prandtl"),
        ({"scalars": {"Rayleigh": 0, "Prandtl": 1}}, "Rayleigh is 0.0, but must be positive"),
        ({"fields": np.zeros((1, 30, 16, 4))}, "30x16 grid.*multiples of 4x4"),
        ({"fields": np.full((1, 32, 16, 4), np.nan)}, "buoyancy has non-finite"),
    ],
)
def test_a_history_that_does_not_suit_is_refused(deterministic, changes, message):
    with pytest.raises(InputError, match=message):
        stream(deterministic.sim, like(deterministic.history, **changes), 1)


def test_values_outside_a_transforms_domain_are_refused(cases):
    case = cases["euler_deterministic"]
    with pytest.raises(InputError, match=r"energy falls to .* log1p"):
        rollout(case.sim, like(case.history, case.history.fields - 100), 1)


def test_bad_ensemble_arguments_are_refused(deterministic, probabilistic):
    with pytest.raises(InputError, match="retrofit it"):
        rollout(deterministic.sim, deterministic.history, 1, members=2)
    with pytest.raises(InputError, match="3 network calls"):
        rollout(probabilistic.sim, probabilistic.history, 10, noise=np.zeros((2, 2, 8)))
    with pytest.raises(InputError, match=r"shape \(2, 8\)"):
        rollout(probabilistic.sim, probabilistic.history, 10, noise=np.zeros((3, 2, 5)))
    with pytest.raises(InputError, match="steps"):
        rollout(probabilistic.sim, probabilistic.history, 0)


def test_a_retrofit_starts_at_the_deterministic_model_and_leaves_it_alone(deterministic):
    base, history = deterministic.sim, deterministic.history
    before, expected = as_vector(base), rollout(base, history, 4)[0]
    sim = retrofit(base, key=KEY)
    assert not base.is_probabilistic
    np.testing.assert_array_equal(as_vector(base), before)

    members = rollout(sim, history, 4, members=2)
    assert 0 < relative_error(members[0], members[1]) < 0.05
    assert relative_error(members[0], expected) < 0.05
    last = "transformer.noise.heads.output.kernel"
    silent = with_arrays(sim, {last: 0 * named_arrays(sim)[last]})
    assert relative_error(rollout(silent, history, 4, members=2)[1], expected) < 1e-5
    with pytest.raises(InputError, match="already"):
        retrofit(sim, key=KEY)


def test_half_of_a_users_own_blocks_take_noise():
    sim = Extrapolator()
    sim.more = nnx.List([Modulation(4) for _ in range(4)])
    sim = retrofit(sim, key=KEY, blocks="half")
    assert [site.heads is not None for site in (sim.modulation, *sim.more)] == [True, False, True, False, True]


def test_mixed_precision_is_close_but_not_equal(probabilistic, forecast):
    mixed = rollout(probabilistic.sim.with_precision("mixed"), probabilistic.history, 10, members=4, key=KEY)
    assert mixed.dtype == jnp.float32
    assert 1e-4 < relative_error(mixed, forecast) < 3e-2
