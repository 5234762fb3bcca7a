import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Extrapolator, relative_error, seeded, small_model

import jaxretro
from jaxretro import InputError, Trajectory
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Origin
from jaxretro.data.augmentation import augmentation_for
from jaxretro.data.symmetry import Symmetry

KEY = jax.random.key(1)
NAMES = ("spin", "v_x", "v_y")
ALL = Symmetries(flips="all", rolls="all", swaps="equal", periods={"y": 2}, pseudoscalars=["spin"])


class Lopsided(jaxretro.Simulator):
    """It reads a constant field, and has no symmetry at all."""

    def __init__(self):
        channels = tuple(jaxretro.Channel(name=name, mean=1.0, std=2.0) for name in NAMES)
        binding = jaxretro.Binding(channels=channels, constants=(jaxretro.Channel(name="depth"),))
        super().__init__(binding, history_length=1, frames_per_call=1, window_length=2)

    def conditions(self, trajectory):
        return self.binding.read_constants(trajectory)

    def encode(self, history):
        return history.conditions, self.binding.normalise(history.fields)

    def advance(self, depth, state, noise):
        frame = 0.5 * jnp.roll(state, 1, 2) + depth[None, None] + seeded("bias", 1, 1, 4, 4, 3)
        return frame, frame


@pytest.fixture(scope="module")
def history():
    return Trajectory(
        seeded("history", 1, 4, 4, 3),
        names=NAMES,
        boundaries="periodic",
        constant_fields=seeded("depth", 4, 4, 1),
        constant_names=["depth"],
        solid=np.arange(16).reshape(4, 4) == 6,
        dataset=Origin("mine", symmetries=ALL),
    )


def test_each_member_is_the_model_under_a_declared_symmetry_drawn_anew_at_each_call(history):
    sim, group = Lopsided(), augmentation_for("symmetries", history)
    symmetries = [
        Symmetry(each.order, each.flips, tuple((x, y)[old] for old in each.order), ALL)
        for each in group.orientations
        for x in range(4)
        for y in (0, 2)
    ]

    def like_history(frames):
        described = {"constant_fields": history.constant_fields, "constant_names": ["depth"], "solid": history.solid}
        return Trajectory(frames, names=NAMES, **described)

    def step(given):
        """`Lopsided`, on the host."""
        state = (np.where(given.solid[None, ..., None], 1, given.fields) - 1) / 2
        return 1 + 2 * (0.5 * np.roll(state, 1, 1) + given.constant_fields + seeded("bias", 1, 1, 4, 4, 3)[0])

    def drawn(before, after):
        images = [(each(like_history(before)), each(like_history(after))) for each in symmetries]
        (index,) = np.flatnonzero([np.nanmax(np.abs(step(old) - new.fields)) < 1e-4 for old, new in images])
        return symmetries[index]

    forecast = np.asarray(jaxretro.rollout(sim, history, 2, members=32, key=KEY, symmetries=True))
    first = [drawn(history.fields, member[:1]) for member in forecast]
    second = [drawn(member[:1], member[1:]) for member in forecast]
    assert len({(each.order, each.flips) for each in first + second}) == 8
    assert len({each.rolls for each in first + second}) == 12
    assert sum(old == new for old, new in zip(first, second, strict=True)) < 4
    np.testing.assert_array_equal(np.isnan(forecast).all(axis=(0, 1, 4)), history.solid)


@pytest.mark.parametrize("free", [{"perturbation": 0.3}, {"perturbation": 0.3, "symmetries": True}])
def test_a_member_is_the_same_in_any_ensemble_on_any_devices_and_in_any_chunks(history, free):
    free = free | {"key": KEY, "climate": [Trajectory(seeded("climate", 50, 4, 4, 3), names=NAMES)]}
    few = jaxretro.rollout(Lopsided(), history, 2, members=3, **free)
    sim = Lopsided().with_limits(member_chunk=1)
    many = np.concatenate(
        list(jaxretro.stream(sim, history, 2, members=4, chunk=1, devices=jax.devices()[:2], **free)), 1
    )
    np.testing.assert_allclose(many[:3], few, atol=1e-5)
    assert many[:, :, ~history.solid].std(axis=0).mean() > 0.05


def test_perturbed_starts_have_the_spread_asked_for():
    class Still(Extrapolator):
        def advance(self, context, state, noise):
            return state, state[:, -1:]

    climate = [Trajectory(3 * seeded("climate", 500, 64, 1), names=["u"])]
    forecast = jaxretro.rollout(Still(), climate[0][:2], 1, members=64, perturbation=0.2, climate=climate)
    assert forecast.std(axis=0).mean() == pytest.approx(0.6, rel=0.05)


def test_walrus_members_draw_their_own_jitter_even_where_the_data_has_no_symmetry():
    sim, (data,) = small_model("walrus")
    sim.noise_embedding = None
    forecast = jaxretro.rollout(sim, data[:2], 1, members=2, symmetries=True)
    assert relative_error(forecast[0], forecast[1]) > 1e-3


def test_a_retrofitted_model_samples_symmetries_beside_its_noise():
    sim = jaxretro.retrofit(Extrapolator(), key=KEY)
    history = Trajectory(seeded("history", 2, 6, 1), names=["u"], boundaries="periodic")
    flips = {"flips": "all", "vectors": []}
    forecast = jax.jit(lambda x: jaxretro.rollout(sim, x, 1, members=3, symmetries=flips))(history)
    assert len(np.unique(forecast, axis=0)) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"symmetries": True}, "no symmetries to sample"),
        ({"symmetries": {"flip": ["x"]}}, "symmetries"),
        ({"perturbation": 0.1}, "no train split"),
        ({"perturbation": -1}, "at least 0"),
        ({"perturbation": 0.1, "climate": [Trajectory(np.zeros((2, 5, 1)), names=["u"])]}, "grids differ"),
    ],
)
def test_what_would_give_no_ensemble_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        jaxretro.rollout(Extrapolator(), Trajectory(np.zeros((2, 6, 1)), names=["u"]), 1, members=2, **arguments)
