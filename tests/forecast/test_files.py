import dataclasses
import shlex
import tracemalloc

import jax
import netCDF4
import numpy as np
import pytest
import xarray as xr
from helpers import Extrapolator, Walker, random_walks, walks

import jaxretro
from jaxretro import InputError, Trajectory, forecast_dataset, write_forecast
from jaxretro.cli.commands import app
from jaxretro.core.trajectory import Origin
from jaxretro.scores.intervals import central_interval, quantiles

pytestmark = pytest.mark.usefixtures("one_device")

SIM = Walker()
SOLID = np.arange(8) == 2
ATTRIBUTES = (
    ("u", "units", "K"),
    ("u", "standard_name", "air_temperature"),
    ("u", "scale_factor", "3"),
    ("x", "units", "m"),
    ("time", "units", "hours since 2000-02-28"),
    ("time", "calendar", "noleap"),
)
DATA = [
    Trajectory(
        walk.fields,
        names=walk.names,
        solid=SOLID,
        time=240 * number + 6.0 * np.arange(9),
        coordinates={"x": np.arange(8.0)},
        dataset=Origin("walks", attributes=ATTRIBUTES),
    )
    for number, walk in enumerate(walks(3, 9, 8))
]
EVERYTHING = {"truth": True, "mean": True, "spread": True, "quantiles": (0.75, 0.25), "intervals": 0.9}
EVERYTHING |= {"thresholds": {"u": (0.5, -1)}, "starts": 2, "steps": 4, "members": 4}


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr("jaxretro.forecast.sizing._CHUNK_FRAMES", 2)
    monkeypatch.setattr("jaxretro.forecast.sizing._plans", {})


@pytest.mark.parametrize("members", [2, 5, 16, 40])
def test_intervals_of_perfect_members_cover_their_level(members):
    rng = np.random.default_rng(0)
    for draw, tolerance in [(rng.standard_normal, 0.007), (rng.standard_exponential, 0.03)]:
        truth, *ensemble = draw((members + 1, 20_000))
        low, high = jax.jit(central_interval)(np.stack(ensemble))
        assert abs(((low <= truth) & (truth <= high)).mean() - 0.9) < tolerance + 0.003 * (members == 40)


@pytest.mark.parametrize("members", [7, 40])
def test_quantiles_are_weibulls_and_keep_nan(members):
    ensemble = np.random.default_rng(0).standard_normal((members, 5))
    ensemble[1, 0] = np.nan
    found = jax.jit(quantiles, static_argnums=1)(ensemble, (0.001, 0.01, 0.2, 0.5, 0.85))
    np.testing.assert_allclose(found[2:], np.quantile(ensemble, (0.2, 0.5, 0.85), axis=0, method="weibull"), atol=1e-6)
    assert (np.diff(found[:, 1:], axis=0) > 0).all()


@pytest.mark.usefixtures("short_chunks")
def test_a_file_of_many_forecasts_has_their_statistics_and_follows_cf(tmp_path, caplog):
    write_forecast(SIM, DATA, tmp_path / "f.nc", **EVERYTHING)
    written = xr.load_dataset(tmp_path / "f.nc")
    xr.testing.assert_identical(written, forecast_dataset(SIM, DATA, **EVERYTHING))
    members = written["u"]
    assert members.dims == ("trajectory", "start", "member", "lead", "x")
    np.testing.assert_array_equal(members.isnull(), np.broadcast_to(SOLID, members.shape))
    assert not written["first_nonfinite_step"].any()
    assert "non-finite" not in caplog.text

    np.testing.assert_array_equal(written["v_truth"].sel(trajectory=1, start=5), DATA[1].fields[5:, :, 1])
    np.testing.assert_allclose(written["u_mean"], members.mean("member"), atol=1e-6)
    np.testing.assert_allclose(written["u_spread"], members.std("member", ddof=1, skipna=False), atol=1e-6)
    expected = np.quantile(members, 0.25, axis=2, method="weibull")
    np.testing.assert_allclose(written["u_quantile"].sel(quantile=0.25), expected, atol=1e-6)
    assert (written["u_upper"] > members).isel(x=~SOLID).all()
    above = (members > 0.5).where(members.notnull()).mean("member")
    np.testing.assert_array_equal(written["u_exceedance"].sel(u_threshold=0.5), above)
    assert "v_exceedance" not in written

    with netCDF4.Dataset(tmp_path / "f.nc") as file:
        assert (file["u"].units, file["u_mean"].standard_name, file["x"].units) == ("K", "air_temperature", "m")
        assert (file["u_exceedance"].units, file["member"].standard_name) == ("1", "realization")
        np.testing.assert_array_equal(file["u_spread"][0, 0, 0].mask, SOLID)
        assert (file["forecast_period"].units, file["forecast_period"][:].tolist()) == ("hours", [6, 12, 18, 24])
        reference = file["forecast_reference_time"]
        assert str(netCDF4.num2date(reference[0, 1], reference.units, reference.calendar)) == "2000-03-01 00:00:00"
        np.testing.assert_array_equal(file["time"][2, 1], DATA[2].time[5:])


@pytest.mark.usefixtures("short_chunks")
def test_a_forecast_is_the_same_in_any_file():
    options = {"steps": 4, "members": 4}
    many = forecast_dataset(SIM, DATA, starts=2, **options)["u"]
    alone = forecast_dataset(SIM, DATA, trajectory=2, start=5, **options)["u"]
    assert alone.dims == ("member", "time", "x")
    np.testing.assert_array_equal(alone, many.sel(trajectory=2, start=5))
    np.testing.assert_array_equal(forecast_dataset(SIM, DATA, trajectory=[2], **options)["u"][0], many[2, 0])
    np.testing.assert_array_equal(
        many[0, 0], np.concatenate([*jaxretro.stream(SIM, DATA[0][:1], **options)], 1)[..., 0]
    )
    assert not np.allclose(*many.diff("lead")[:2, 0, ..., 0], atol=0.01)  # each trajectory has its own noise


@pytest.mark.usefixtures("short_chunks")
def test_trajectories_of_different_lengths_and_no_members():
    data = [DATA[0], DATA[1][:6]]
    dataset = forecast_dataset(SIM, data, members=4, keep_members=False, truth=True)
    assert {"u_mean", "u_spread", "u_truth"} == {name for name in dataset.data_vars if name.startswith("u")}
    assert dataset["u_truth"][..., 0].notnull().sum("lead").values.tolist() == [8, 5]
    dataset = forecast_dataset(SIM, data, members=4, starts=2, steps=2)
    assert (dataset["start"].values.tolist(), dataset["frames_given"].values.tolist()) == ([0, 1], [[1, 7], [1, 4]])


def test_names_that_are_taken_stay_apart(tmp_path):
    names = ("u", "u_mean", "source", "lead", "du/dx")
    walk = random_walks(1, 3, names=names)[0]
    walk.coordinates = {"member": np.arange(6)}
    write_forecast(Extrapolator(names), [walk], tmp_path / "f.nc", mean=True, truth=True)
    written = xr.load_dataset(tmp_path / "f.nc")
    assert {"u_mean", "u_mean_", "source", "lead_field", "du_dx"} < set(written.data_vars)
    assert written["source"].dims == ("trajectory", "member", "lead", "member_axis")
    np.testing.assert_array_equal(written["u_mean_"], written["u"][:, 0])


def test_memory_does_not_grow_with_the_length(tmp_path):
    walk, peaks = walks(1, 2, 256)[0], []
    for steps in (64, 128, 1280):  # the first compiles
        tracemalloc.start() if steps > 64 else None
        write_forecast(SIM, walk, tmp_path / f"{steps}.nc", steps=steps, members=4, mean=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < (tmp_path / "1280.nc").stat().st_size / 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thresholds": {"w": 1}}, "threshold for w, but the fields are u, v"),
        ({"thresholds": {"u": "12"}}, "finite numbers"),
        ({"quantiles": [95]}, "between 0 and 1"),
        ({"members": 1, "spread": True}, "at least 2 members"),
        ({"trajectory": [0, 3]}, "no trajectory 3"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"start": 9}, "say how many steps"),
        ({"steps": 10**12}, "more than is free"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        forecast_dataset(SIM, DATA, **options)


def test_trajectories_that_share_no_coordinates_are_refused():
    moved, renamed = DATA[1][:], DATA[1][:]
    moved.coordinates, renamed.dataset = {"x": np.arange(8.0) ** 2}, dataclasses.replace(moved.dataset, attributes=())
    for other, message in [(moved, "different grid points"), (renamed, "different units")]:
        with pytest.raises(InputError, match=message):
            forecast_dataset(SIM, [DATA[0], other])


def test_the_command_writes_a_free_ensemble(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxretro.checkpoint.load_on_host", lambda _: Extrapolator())
    splits = {split: np.stack([walk.fields for walk in random_walks(3, 6)]) for split in ("train", "test")}
    jaxretro.write_well("data", splits, names=["u"], boundaries=["periodic"])

    def command(options):
        app(shlex.split(f"rollout model data --out f.nc {options}"), standalone_mode=False)

    command("--trajectories all --starts 2 --steps 2 --perturbation 0.3 --no-members --spread --threshold u=-1e-1")
    assert "6 forecasts, 16 members, 2 frames" in capsys.readouterr().out
    written = xr.load_dataset("f.nc")
    assert ("u" in written, written["u_threshold"].item(), written.attrs["perturbation"]) == (False, -0.1, 0.3)
    assert (written["u_spread"] > 0).all()
    for options, message in [
        ("--trajectories 0", "how many, or all"),
        ("--trajectories 2 --trajectory 1", "either"),
        ("--threshold 0.8", "FIELD=VALUE"),
    ]:
        with pytest.raises(InputError, match=message):
            command(f"{options} --overwrite")
