"""The rows that a model has to beat: free ensembles, and forecasts from elsewhere."""

import dataclasses

import jax
import numpy as np
import pytest
import xarray as xr
from helpers import Extrapolator, Walker, walks

import jaxretro
from jaxretro import InputError, Trajectory, evaluate
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Origin
from jaxretro.core.weights import with_arrays
from jaxretro.evaluation import amplitude
from jaxretro.evaluation.outside import line_up
from jaxretro.evaluation.plan import make_plan
from jaxretro.evaluation.verdict import reach_verdict

pytestmark = pytest.mark.usefixtures("one_device")


def standing(count, seed, jump=0.3):
    """Fields of variance 1 that move once, by `jump`. The right perturbation is of that size."""
    rng = np.random.default_rng(seed)
    fields = (
        rng.normal(size=(count, 1, 400, 1))
        + jump * rng.normal(size=(count, 1, 400, 1)) * (np.arange(4) > 1)[:, None, None]
    )
    origin = Origin("standing", symmetries=Symmetries(rolls="all"))
    return [Trajectory(each, names=["u"], boundaries="periodic", dataset=origin) for each in fields]


def test_the_rival_is_the_best_free_ensemble_with_its_amplitude_chosen_on_validation_data(monkeypatch):
    tried, roll_out = [], amplitude.roll_out
    monkeypatch.setattr(amplitude, "roll_out", lambda *given: tried.append(given) or roll_out(*given))
    sim = Extrapolator()
    still = with_arrays(sim, {"output.kernel": 0 * sim.output.kernel[...], "output.bias": 0 * sim.output.bias[...]})
    models, data = {"base": still, "ours": jaxretro.retrofit(still, key=jax.random.key(0))}, standing(8, 0)
    options = {"climate": standing(50, 1), "symmetries": True}
    evaluation = evaluate(models, data, validation=standing(8, 2, jump=0.5), **options)
    free = ["perturbed", "symmetries", "perturbed+symmetries"]
    assert evaluation.models == ["base", "ours", "ours+symmetries", "persistence", "climatology", *free]
    method = evaluation.scores.attrs
    assert (method["perturbation"], method["perturbation_with_symmetries"]) == (0.5, 0.5)  # not the test data's 0.3
    assert len(tried) == 2 * 8 // 2  # at most half of each row's, on so small a grid
    assert reach_verdict(evaluation).headline == "ours is worse than the best free ensemble (perturbed)."

    assert jaxretro.choose_perturbation(still, data[:2], climate=options["climate"]) == 0.3
    for validation, said in [(None, "0.1 is untuned"), (data, "chosen on trajectories that are scored")]:
        verdict = reach_verdict(evaluate({"base": still}, data[:1], validation=validation, symmetries=False))
        assert said in verdict.caveats[-1]


def test_the_trials_do_not_depend_on_the_chunks():
    data, sim = walks(1, 100, 2**14), Walker()
    plan = make_plan({"m": sim}, data, data, 16, None, None)
    for chunk in (1, 64):
        assert amplitude.plan_trials(dataclasses.replace(plan, chunk=chunk), sim, data, 16).lengths == (25,)


def test_a_calibrated_model_and_its_file_are_scored_with_their_conformal_intervals(tmp_path):
    narrow, data = Walker((0.5, 0.5)), walks(1, 4, 2000)
    sim = jaxretro.calibrate(narrow, walks(12, 4, 2000, seed=1), members=4)
    sim = sim.with_calibration(
        dataclasses.replace(
            sim.calibration,
            spread=((1.0, 1.0),) * 3,
            widths=tuple(tuple(tuple(2 * x for x in row) for row in table) for table in sim.calibration.widths),
        )
    )  # so that only its intervals are right
    jaxretro.write_forecast(sim, data, tmp_path / "f.nc", members=4, truth=True)
    evaluation = evaluate({"narrow": narrow, "calibrated": sim, "file": tmp_path / "f.nc"}, data, members=4)
    np.testing.assert_allclose(evaluation.means("coverage").values[:3, 0], [0.72, 0.9, 0.9], atol=0.025)
    assert evaluation.scores["calibrated"].values.tolist()[:2] == [False, True]
    with pytest.raises(InputError, match="the truth that it holds is not frame 1"):
        evaluate({"file": tmp_path / "f.nc"}, walks(1, 4, 2000, seed=5))


ORIGIN = Origin("sea", attributes=(("time", "units", "hours since 2000-01-01"), ("u", "units", "m s-1")))
FIELDS = np.random.default_rng(0).normal(size=(2, 9, 4, 3, 1)).astype(np.float32)
POINTS = {"x": np.arange(4) / 2, "y": np.array([0.0, 1, 3])}
DATA = [
    Trajectory(
        x,
        names=["u"],
        time=24 + 6.0 * np.arange(9),
        coordinates=POINTS,
        dataset=ORIGIN,
        source=f"trajectory {i} of /d/test/a.h5",
    )
    for i, x in enumerate(FIELDS)
]
HOURS, EPOCH = np.timedelta64(1, "h"), np.datetime64("2000-01-01", "ns")
#: The truth itself, as forecasts of three frames from two and from five.
EXACT = xr.Dataset(
    {"u": (("trajectory", "start", "lead", "x", "y"), np.stack([FIELDS[:, 2:5], FIELDS[:, 5:8]], axis=1)[..., 0])},
    {"start": [2, 5], "lead": [1, 2, 3], **POINTS},
)
DATED = EXACT.assign_coords(start=EPOCH + HOURS * np.array([30, 48]), lead=HOURS * np.array([6, 12, 18]))
FIRST = EXACT.isel(start=0, drop=True).rename(lead="time")
#: As release 0.4.0 wrote one.
OLD = (
    FIRST.isel(trajectory=0)
    .expand_dims("member")
    .assign_coords(time=np.float32([36, 42, 48]), frame=("time", [2, 3, 4]))
)
OLD = OLD.assign_attrs(source="trajectory 0 of /moved/test/a.h5", start=2)


def read_back(source, data=DATA, start=None):
    outside = line_up("theirs", source, data, start, 1, 1)
    plan = make_plan({}, data, data, 2, start, None, None, [outside])
    for case in plan.cases:
        truth = data[case.trajectory].fields[case.start :: plan.stride][: case.steps]
        np.testing.assert_array_equal(outside.read(case, range(1, case.steps + 1), ["u"])[0], truth)
    return [case[1:] for case in plan.by_trajectory[0]]


@pytest.mark.parametrize(
    "dataset",
    [
        EXACT,
        EXACT["u"].expand_dims(realization=2).transpose("y", "lead", ..., "realization"),
        EXACT.isel(y=[2, 1, 0], x=[2, 3, 0, 1]).astype(float),
        EXACT.assign_coords(trajectory=[0, 1]).isel(trajectory=[1, 0], start=[1, 0]),
        EXACT.rename(x="lon", y="lat").assign_coords(lead=[6.0, 12, 18]),
        DATED.rename(start="time", lead="prediction_timedelta"),
        DATED.rename(start="init_time", lead="step").assign_coords(valid_time=lambda x: x.init_time + x.step),
        DATED.assign_coords(lead=("lead", [0.25, 0.5, 0.75], {"units": "days"})),
    ],
)
def test_a_forecast_lines_up_however_its_tool_labels_it(dataset):
    assert read_back(dataset) == [(2, 3), (5, 3)]


def test_files_line_up_and_given_frames_are_not_scored(tmp_path):
    OLD.to_netcdf(tmp_path / "old.nc")
    DATED.to_netcdf(tmp_path / "dated.nc")
    assert read_back(str(tmp_path / "old.nc"), DATA[:1]) == [(2, 3)]
    assert read_back(tmp_path / "dated.nc", start=5) == [(5, 3)]
    assert read_back(FIRST.assign_coords(time=[36.0, 42, 48])) == [(2, 3)]
    assert read_back(FIRST.assign_coords(time=[36.0, 42, 48]), start=3) == [(3, 2)]
    assert read_back(DATED.assign_coords(start=DATED.start + 6 * HOURS, lead=DATED.lead - 6 * HOURS)) == [
        (3, 2),
        (6, 2),
    ]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (EXACT.rename(u="v"), "it holds v, and the truth's fields are u"),
        (EXACT.rename(u="u_mean"), "scores need the members"),
        (EXACT.expand_dims(level=2), "its dimensions are level, "),
        (EXACT.isel(x=slice(3)), "its grid is 3x3, and the truth's is 4x3"),
        (EXACT.assign_coords(x=EXACT.x + 0.25), "the truth has a point at x = 0, where its x is 0.25"),
        (EXACT.assign(u=EXACT.u.assign_attrs(units="cm s-1")), "its u is in 'cm s-1'"),
        (EXACT.isel(trajectory=[0]), "it has 1 along `trajectory`, and the truth has 2"),
        (OLD, "no forecast of trajectory 1 of /d/test/a.h5"),
        (OLD.assign_attrs(source="trajectory 0 of /d/valid/a.h5"), "no forecast of trajectory 0"),
        (EXACT.assign_coords(lead=[0, 1, 2]), "its leads count from 0"),
        (EXACT.isel(lead=[1, 2]), "the first lead that is scored is 1, and its leads are 2, 3"),
        (EXACT.assign_coords(start=[20, 50]), "it predicts none of the 9 frames"),
        (DATED.assign_coords(start=DATED.start + 3 * HOURS), "starts at time 33, where .* has no frame"),
        (FIRST.assign_coords(time=[1.0, 2, 3]), "it predicts time 1, where .* has times from 24 to 72, 6 apart"),
        (FIRST.assign_coords(time=[30.0, 36, 42], frame=("time", [2, 3, 4])), "it has frame 2 at time 30"),
        (FIRST.assign_coords(time=[24.0, 30, 36]), "it begins at the time of the truth's first frame, but not with"),
        (FIRST.assign_coords(time=[36.0, 42.7, 49.4]), "it predicts time 49.4"),
        (EXACT.assign_coords(lead=[1, 2, 4]), "it has lead 4 but lacks 3"),
        (EXACT.assign_coords(start=[1, 4]), "one frame later far better"),
        (EXACT.assign_coords(start=[3, 6]), "its first lead is the last given frame"),
        (EXACT.assign_coords(start=[3, 6]) + 0.1, "one frame earlier far better"),
        (FIRST.assign_coords(time=[36.0, 42, 48]) + xr.DataArray([0, 0, 1], dims="time"), "how many it was given"),
        (EXACT.assign_coords(lead=[2, 3, 4], frame=EXACT.start + EXACT.lead - 1), "`lead` and its `frame` disagree"),
        (EXACT.expand_dims(member=0), "it has 0 members"),
        (__file__, "is no forecast that xarray can open"),
    ],
)
def test_a_forecast_that_does_not_line_up_is_refused_with_the_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        read_back(source)


def test_persistence_and_models_of_the_wrong_speed_are_not_taken_for_shifted():
    data = [Trajectory(np.arange(9.0)[:, None, None] * np.ones((1, 4, 1)), names=["u"])]
    for speed in (0, 0.5, 0.8, 1.3, 2):
        values = speed * data[0].fields[1:, :, 0]
        assert line_up("theirs", xr.Dataset({"u": (("lead", "x"), values)}), data, None, 1, 1).members == 1


def test_a_model_is_scored_from_the_starts_of_its_own_file_as_that_is():
    sim, data = Extrapolator(time_stride=2), [Trajectory(x.reshape(9, 12, 1), names=["u"]) for x in FIELDS]
    dataset = jaxretro.forecast_dataset(sim, data, starts=2, steps=2)
    evaluation = evaluate({"model": sim, "file": dataset}, data, members=2, perturbation=0)
    assert (evaluation.candidate, evaluation.baseline) == ("model", "file")
    scores = evaluation.scores
    assert (scores["start"].values.tolist(), scores["lead"].values.tolist()) == ([3, 5], [2, 4])
    np.testing.assert_allclose(scores["crps"].sel(model="file"), scores["crps"].sel(model="model"), rtol=1e-5)
