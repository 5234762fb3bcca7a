import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scoringrules
from helpers import DATA, relative_error

from jaxretro import InputError, fair_crps
from jaxretro.scores import metrics
from jaxretro.scores.bootstrap import bootstrap_improvement, bootstrap_median
from jaxretro.simulator import Prediction
from jaxretro.training.objectives import score

ORACLE = dict(np.load(DATA / "metrics.npz"))


def draw(members, points, seed=0):
    values = np.random.default_rng(seed).normal(size=(members + 1, points)).astype(np.float32)
    return values[1:], values[0]


def all_pairs(forecast, truth):
    members = len(forecast)
    spread = jnp.abs(forecast[:, None] - forecast[None] + 0.0) * (1 - jnp.eye(members))[..., None]
    return jnp.abs(forecast - truth[None]).mean(0) - spread.sum((0, 1)) / (2 * members * (members - 1))


# The larger cases take several blocks, the last one overlapping, and more members than are unrolled.
@pytest.mark.parametrize(("members", "points"), [(2, 50), (3, 1), (16, 20_001), (37, 4000), (256, 600)])
def test_crps_agrees_with_scoringrules(members, points):
    forecast, truth = draw(members, points)
    expected = scoringrules.crps_ensemble(truth.astype(float), forecast.T.astype(float), estimator="fair")
    np.testing.assert_allclose(fair_crps(forecast, truth), expected, atol=2e-6)


@pytest.mark.parametrize(("members", "points"), [(4, 30), (19, 7000)])
def test_crps_gradient_is_that_of_the_pairwise_formula(members, points):
    forecast, truth = draw(members, points)
    weights = np.random.default_rng(1).normal(size=points)
    ours, plain = (
        jax.grad(lambda *arrays, crps=crps: (crps(*arrays) * weights).sum(), (0, 1))(forecast, truth)
        for crps in (fair_crps, all_pairs)
    )
    for actual, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_crps_and_its_gradient_make_no_member_by_member_array():
    forecast, truth = draw(23, 7)
    program = str(jax.make_jaxpr(jax.value_and_grad(lambda x: fair_crps(x, truth).sum()))(forecast))
    assert "[23,7]" in program
    assert not any(shape in program for shape in ("23,23", "529", "253"))


@pytest.mark.parametrize("members", [2, 4, 16])
def test_crps_is_unbiased_for_any_ensemble_size(members):
    assert fair_crps(*draw(members, 100_000)).mean() == pytest.approx(1 / np.sqrt(np.pi), abs=0.007)


def test_one_member_gives_the_absolute_error():
    forecast, truth = draw(1, 20)
    np.testing.assert_array_equal(fair_crps(forecast, truth), np.abs(forecast[0] - truth))


def test_masked_points_give_no_value_and_no_gradient_even_if_nan():
    forecast, truth = draw(4, 3)
    expected = np.array([0, 2, 0]) * fair_crps(forecast, truth)
    truth[0], forecast[1, 2] = np.nan, np.inf
    weights = np.array([0, 2, 0])
    np.testing.assert_allclose(fair_crps(forecast, truth, weights), expected)
    gradient = jax.grad(lambda x: fair_crps(x, truth, weights).sum())(forecast)
    np.testing.assert_array_equal(gradient[:, [0, 2]], 0)


def test_a_nan_member_is_not_averaged_away():
    forecast, truth = draw(4, 2)
    forecast[3, 0] = np.nan
    assert np.isnan(fair_crps(forecast, truth)).tolist() == [True, False]


def test_crps_computes_half_precision_inputs_in_float32_and_maps():
    forecast, truth = (jnp.asarray(array, jnp.bfloat16) for array in draw(5, 12))
    mapped = jax.vmap(fair_crps, (1, 0))(forecast, truth)
    assert mapped.dtype == jnp.float32
    np.testing.assert_allclose(mapped, all_pairs(forecast.astype("f4"), truth.astype("f4")), atol=1e-6)


def test_members_on_the_wrong_axis_are_refused():
    with pytest.raises(InputError, match="member"):
        fair_crps(np.zeros((5, 3)), np.zeros(5))


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("lola_crps", metrics.crps),
        ("scoringrules_crps_fair", metrics.crps),
        ("paper_vrmse", metrics.vrmse),
        ("paper_skill", metrics.skill),
        ("paper_spread", lambda forecast, _: metrics.spread(forecast)),
        ("paper_ssr", metrics.spread_skill_ratio),
    ],
)
def test_metrics_match_the_reference_values(name, metric):
    for size, expected in zip(ORACLE["ensemble_sizes"].astype(int), ORACLE[name], strict=True):
        if size > 1 or name != "scoringrules_crps_fair":
            actual = jax.jit(jax.vmap(metric))(ORACLE["ensemble"][:, :size], ORACLE["truth"])
            np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_pointwise_crps_matches_the_reference_in_every_channel():
    actual = fair_crps(ORACLE["ensemble"].swapaxes(0, 1), ORACLE["truth"])
    for channel in range(3):
        assert relative_error(actual[..., channel], ORACLE["scoringrules_crps_fair_pointwise"][..., channel]) < 1e-6


def test_masked_loss_and_its_gradient_at_ties_match_upstream():
    weights = 1.0 - ORACLE["loss_mask"].reshape(2, 3, 1, 1, 1)

    def loss(forecast):
        return score("crps", Prediction(forecast.swapaxes(0, 1), ORACLE["truth"], weights))

    forecast = ORACLE["ensemble"][:, :4]
    np.testing.assert_allclose(loss(forecast), ORACLE["lola_masked_loss"].mean(axis=1), rtol=1e-5)
    gradient = jax.grad(lambda x: loss(x).mean())(forecast)
    np.testing.assert_allclose(gradient, ORACLE["lola_masked_loss_grad"], atol=1e-10)


def test_bootstrap_interval_covers_the_true_median():
    samples = np.random.default_rng(0).lognormal(size=(300, 60))
    intervals = [bootstrap_median(sample, seed) for seed, sample in enumerate(samples)]
    assert 0.88 < np.mean([low <= 1 <= high for _, low, high in intervals]) < 0.98


def test_improvement_is_paired():
    baseline = np.random.default_rng(0).lognormal(size=31)
    np.testing.assert_allclose(bootstrap_improvement(0.6 * baseline, baseline), 40)
