from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scoringrules
from helpers import DATA, relative_error

from jaxretro import InputError, fair_crps
from jaxretro.core.prediction import Prediction
from jaxretro.scores import metrics, spectra
from jaxretro.scores.bootstrap import (
    bootstrap_improvement,
    bootstrap_median,
    improvement_interval,
    mean_interval,
    median_interval,
)
from jaxretro.scores.events import brier_score, count_outcomes
from jaxretro.scores.grid import member_sum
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
        ("paper_vrmse", partial(metrics.vrmse, conventions="paper")),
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


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("lola_vrmse", partial(metrics.vrmse, conventions="lola")),
        ("well_vrmse", partial(metrics.vrmse, conventions="the_well")),
        ("lola_spread_skill", partial(metrics.spread_skill_ratio, conventions="lola")),
        ("lola_energy_score", metrics.energy_score),
    ],
)
def test_upstreams_own_scores_match_their_reference_values(name, metric):
    actual = jax.jit(jax.vmap(metric))(ORACLE["ensemble"], ORACLE["truth"])
    np.testing.assert_allclose(actual, ORACLE[name][-1], rtol=1e-5)


SCORES = metrics.crps, metrics.skill, metrics.vrmse, metrics.spread_skill_ratio, metrics.energy_score


@pytest.mark.parametrize("grid", [(7,), (32, 32), (8, 8, 8)])
def test_one_field_needs_no_channel_axis(grid):
    truth, *forecast = np.random.default_rng(0).normal(size=(4, 2, *grid)).astype(np.float32)
    forecast, space = np.array(forecast), tuple(range(1, truth.ndim))
    skill = ((forecast.mean(0) - truth) ** 2).mean(space) ** 0.5
    expected = skill / truth.std(space), (forecast.var(0, ddof=1).mean(space) * 4 / 3) ** 0.5 / skill
    actual = jax.jit(lambda x, y: (metrics.vrmse(x, truth=y), metrics.spread_skill_ratio(x, y, "paper")))(
        forecast, truth
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("score", SCORES)
def test_a_last_axis_that_may_be_space_is_never_taken_for_channels(score):
    def shape(*frame, **options):
        return jax.eval_shape(partial(score, **options), np.ones((3, 2, *frame)), np.ones((2, *frame))).shape

    assert [shape(32, 32), shape(16, 8, channels=False), shape(16, 8, channels=True)] == [(2,), (2,), (2, 8)]
    assert [shape(6, 2), shape(64, 64, 11), shape(4, 4, 4, 4)] == [(2, 2), (2, 11), (2, 4)]
    for frame in [(16, 8), (128, 8), (128, 384), (512, 128), (4, 4), (32, 32, 16)]:
        with pytest.raises(InputError, match="pass channels=True"):
            shape(*frame)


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


def power_spectrum(forecast):
    return spectra.amplitude_spectrum(forecast) ** 2


def test_spectra_and_their_error_match_lolas():
    ours, truth = (
        np.asarray(jax.jit(jax.vmap(power_spectrum))(array)) for array in (ORACLE["ensemble"], ORACLE["truth"][:, None])
    )
    edges = spectra.wavenumbers((24, 16))
    np.testing.assert_allclose(edges, ORACLE["lola_wavenumbers"], rtol=1e-6)
    np.testing.assert_allclose(truth, ORACLE["lola_spectrum_truth"], rtol=1e-5)
    np.testing.assert_allclose(ours, ORACLE["lola_spectrum_members"].mean(axis=1), rtol=1e-5)
    error = spectra.spectral_error(ours, truth, edges, 1e-6)
    np.testing.assert_allclose(error, ORACLE["lola_rmse_p_log"][-1], atol=1e-6)


@pytest.mark.parametrize("grid", [(9,), (6, 1), (4, 6, 5)])
def test_spectrum_is_the_binned_full_fft_on_any_grid(grid):
    field = np.random.default_rng(0).normal(size=grid)
    radii = np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, grid), indexing="ij"), axis=0)
    power, edges = abs(np.fft.fftn(field)) ** 2 / field.size, np.array([0, *spectra.wavenumbers(grid)]) + 1e-12
    expected = [power[(low < radii) & (radii <= high)].mean() for low, high in pairwise(edges)]
    np.testing.assert_allclose(jax.jit(power_spectrum)(field[None, None, ..., None])[0, 0], expected, rtol=1e-5)


@jax.jit
def calibration(forecast, truth):
    counts = metrics.rank_histogram(forecast, truth, np.random.default_rng(2).random(truth.shape, np.float32))[0, 0]
    return metrics.spread_skill_ratio(forecast, truth)[0, 0], counts / counts.mean()


@pytest.mark.parametrize("members", [2, 16])
def test_a_calibrated_ensemble_has_a_ratio_of_one_and_flat_ranks(members):
    signal = np.random.default_rng(1).normal(0, 5, size=(1, 200_000, 1))
    forecast, truth = (noise[..., None, :, None] for noise in draw(members, 200_000))
    for rounded in (np.asarray, np.rint):  # whole numbers tie often
        ratio, ranks = calibration(rounded(signal + forecast), rounded(signal + truth))
        assert ratio == pytest.approx(1, abs=0.01)
        np.testing.assert_allclose(ranks, 1, atol=0.04)

    ratio, ranks = calibration(signal + forecast / 2, signal + truth)
    assert ratio < 0.6
    assert min(ranks[0], ranks[-1]) > 1.5 * ranks[members // 2]
    _, ranks = calibration(signal + forecast + 1, signal + truth)
    assert (np.diff(ranks) < 0).all()


def test_sums_over_members_are_the_same_off_the_cpu(monkeypatch):
    forecast = jnp.asarray(draw(5, 7)[0])
    looped = member_sum(jnp.square, forecast)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    np.testing.assert_allclose(member_sum(jnp.square, forecast), looped, rtol=1e-6)


def test_a_cell_of_twice_the_size_counts_twice_and_a_solid_one_not_at_all():
    truth, *forecast = np.random.default_rng(0).normal(5, 1, size=(4, 2, 6, 1)).astype(np.float32)
    forecast, sizes = np.array(forecast), np.array([0, 2, 1, 0, 3, 1])
    repeated = forecast.repeat(sizes, axis=2), truth.repeat(sizes, axis=1)
    forecast[:, :, sizes == 0], truth[:, sizes == 0] = np.nan, np.inf

    @jax.jit
    def scores(forecast, truth, weights):
        cells = truth.shape[1] if weights is None else 4
        ranks = metrics.rank_histogram(forecast, truth, jnp.zeros_like(truth), weights=weights) / cells
        *means, energy = (score(forecast, truth, weights=weights) for score in (metrics.peak_error, *SCORES))
        return *means, energy / cells**0.5, ranks

    for actual, expected in zip(scores(forecast, truth, 0.1 * sizes), scores(*repeated, None), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    with pytest.raises(InputError, match="the grid's shape, 6; got 3"):
        metrics.vrmse(forecast, truth, weights=np.ones(3))


def test_brier_scores_agree_with_scoringrules_and_the_fair_one_is_unbiased():
    forecast, truth = draw(4, 50_000)
    sizes = np.random.default_rng(1).random(50_000)
    outcomes = jax.jit(count_outcomes)(forecast[:, None, :, None], truth[None, :, None], np.array([0.5]), sizes)
    expected = scoringrules.brier_score((truth > 0.5).astype(float), (forecast > 0.5).mean(axis=0))
    assert brier_score(outcomes, fair=False).item() == pytest.approx(np.average(expected, weights=sizes), rel=1e-5)
    assert brier_score(outcomes).item() == pytest.approx(0.3085 * 0.6915, rel=0.02)  # with the true probability


def covered(bounds, truth):
    return np.mean((bounds[..., 1] <= truth) & (truth <= bounds[..., 2]))


@pytest.mark.parametrize("count", [6, 8, 13, 20, 60])
@pytest.mark.parametrize("level", [95, 68])
def test_intervals_of_medians_and_means_cover_what_they_say(count, level):
    rng, shape = np.random.default_rng(0), (20_000, count)
    for samples, median in [(rng.normal(size=shape), 0), (rng.lognormal(size=shape), 1), (rng.random(shape), 0.5)]:
        assert covered(median_interval(samples, level), median) == pytest.approx(level / 100, abs=0.012)
    assert covered(mean_interval(rng.normal(size=shape), level), 0) == pytest.approx(level / 100, abs=0.012)


@pytest.mark.parametrize("count", [6, 8, 20])
@pytest.mark.parametrize("shared", [0, 1])
def test_an_improvements_interval_covers_at_least_what_it_says(count, shared):
    rng = np.random.default_rng(0)
    baseline, model = rng.lognormal(0, shared, size=(1000, count)) * rng.lognormal(0, 0.3, size=(2, 1000, count))
    assert 0.94 < covered(improvement_interval(0.7 * model, baseline), 30) < 0.998


def test_improvement_is_paired():
    baseline = np.random.default_rng(0).lognormal(size=31)
    np.testing.assert_allclose(bootstrap_improvement(0.6 * baseline, baseline), 40)


def test_bootstrap_skips_what_does_not_apply_and_keeps_infinity():
    assert bootstrap_median(np.array([np.nan, 2, np.nan])) == (2, 2, 2)
    assert np.isnan(bootstrap_median(np.full(3, np.nan))).all()
    assert bootstrap_median(np.array([1, 1, 1, np.inf, np.inf])) == (1, 1, np.inf)
    assert bootstrap_improvement(np.full(3, np.inf), np.full(3, np.inf)) == (0, 0, 0)
