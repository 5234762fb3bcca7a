"""Neither a blow-up nor a field's units may mislead an evaluation."""

import csv

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxretro
from jaxretro import InputError, Trajectory, evaluate
from jaxretro.evaluation.results import ALL_METRICS
from jaxretro.evaluation.tables import write_tables
from jaxretro.evaluation.verdict import reach_verdict

pytestmark = pytest.mark.usefixtures("one_device")


class Decay(jaxretro.Simulator):
    """Multiplies each field by its rate. `kicks` multiply each member once more, on marked trajectories."""

    def __init__(self, rates, kicks=None):
        binding = jaxretro.Binding(channels=[jaxretro.Channel(name=name) for name in "uv"])
        super().__init__(binding, history_length=1, frames_per_call=1, window_length=2)
        self.rates, self.kicks = nnx.Param(np.float32([[rates]])), nnx.Param(np.float32(kicks or [1, 1]))
        self.modulation = jaxretro.Modulation(1)

    def conditions(self, trajectory):
        return trajectory.scalars["marked"]

    def encode(self, history):
        return history.conditions, history.fields[-1]

    def advance(self, marked, state, noise):
        state = state * self.rates[...]
        if noise is None:
            return state, state[:, None]
        factors = (1 + 0.01 * noise[:, 0]) * jnp.where(marked, self.kicks[...][: len(state)], 1)
        return state, (factors[:, None, None] * state)[:, None]


def decays(count, units=(1, 1), marked=0):
    starts = np.random.default_rng(0).normal(size=(count, 1, 8, 2)).astype(np.float32)
    fields = np.float32(units) * starts * np.float32(0.8) ** np.arange(4, dtype=np.float32)[:, None, None]
    return [Trajectory(each, names=["u", "v"], scalars={"marked": index < marked}) for index, each in enumerate(fields)]


def scored(data, rates=(0.8, 0.8), kicks=None, **options):
    ours = jaxretro.retrofit(Decay(rates, kicks), key=jax.random.key(0))
    return evaluate({"base": Decay((0.75, 0.7)), "ours": ours}, data, members=2, **options)


# The fair CRPS does not see the second, nor the members' mean the third.
@pytest.mark.parametrize("kicks", [[1e15, 1e15], [1, 1e3], [1e6, -1e6], [1e30, 1e30], [np.inf, 1], [1, np.nan]])
def test_a_model_that_blows_up_on_a_minority_is_worse(kicks, tmp_path):
    evaluation = scored(decays(40, marked=12), kicks=kicks, baseline="base")
    assert evaluation.improvement("ours", "base").median > 50
    assert [evaluation.blow_ups(row) for row in evaluation.models] == [0, 12, 0, 0, 0]
    headline = "ours is worse than base: it blows up on 12 of 40 trajectories (base: 0)"
    assert reach_verdict(evaluation)[:2] == ("worse", f"{headline}, and the baseline perturbed wins.")
    if kicks[0] == 1e15:
        write_tables(evaluation, tmp_path)
        for name in ("overall", "by_field", "by_lead", "by_regime", "by_size"):
            rows = csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines())
            assert {row["blow_ups"] for row in rows if row["model"] == "ours"} == {"12"}


def test_no_score_and_no_verdict_depends_on_a_fields_units():
    """`ours` is the better on one field and the worse on the other, so the plain CRPS follows the larger."""
    plain = scored(decays(20), (0.73, 0.8))
    assert reach_verdict(plain).outcome == "better"
    powers = dict.fromkeys(("crps", "energy", "peak_error", "field_scale"), 1)
    powers = dict.fromkeys(ALL_METRICS, 0) | powers | dict.fromkeys(("spectrum", "true_spectrum", "true_variance"), 2)
    for units in [(1e8, 1), (1, 1e-8), (1e-28, 1e33), *10 ** np.random.default_rng(0).uniform(-25, 25, (3, 2))]:
        other = scored(decays(20, units), (0.73, 0.8))
        assert reach_verdict(other) == reach_verdict(plain)
        factor = plain.scores["field"].copy(data=np.array(units, float))
        for name, power in powers.items():
            actual, expected = other.scores[name] / factor**power, plain.scores[name]
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5, err_msg=name)
        assert not other.scores["blown_up"].any()


def test_the_vrmse_is_that_of_evaluate_and_only_the_papers_has_an_absolute_epsilon():
    [noise] = decays(1, (1e-8, 1e-8))
    noise.fields[1] = 0  # a flow at rest, whose VRMSE rests on the epsilon
    truth, held = noise.fields[1:], noise.fields[None, :1].repeat(3, axis=1)
    errors = ((held[0] - truth).astype(float) ** 2).mean(axis=1)
    for options, epsilon in [({}, 1e-6 * truth.var(axis=(0, 1))), ({"conventions": "paper"}, 1e-6)]:
        expected = np.sqrt(errors / (truth.var(axis=1) + epsilon))
        actual = jax.jit(lambda *arrays, options=options: jaxretro.vrmse(*arrays, **options))(held, truth)
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    actual = scored([noise]).scores["vrmse"].sel(model="persistence", trajectory=0)
    np.testing.assert_allclose(actual, jax.jit(jaxretro.vrmse)(held, truth), rtol=1e-5)


def test_non_finite_data_is_not_blamed_on_the_models():
    spoiled = decays(1)
    spoiled[0].fields[1:, 3, 1] = np.nan
    for data, climate in [(spoiled, decays(1)), (decays(1), [spoiled[0][1:]])]:
        with pytest.raises(InputError, match="v has non-finite values"):
            scored(data, climate=climate)


def test_a_blow_up_counts_in_a_field_that_is_always_zero():
    class Leaking(Decay):
        def decode(self, marked, frames):
            return frames.at[..., 1].add(1e15 * marked + 1e-3)

    evaluation = evaluate({"ours": Leaking((0.8, 0.8))}, decays(4, units=(1, 0), marked=3), members=2, perturbation=0)
    assert evaluation.blow_ups("ours") == 3
