"""What `dataset.yaml` says: splits, solid cells, boundaries and names; and the statistics that follow from it."""

import os

import h5py
import numpy as np
import pytest
from layouts import describe, flow, frames_of, normal, stacked
from numpy.testing import assert_array_equal

from jaxretro import InputError, Trajectory, open_data, standardising_binding, write_well
from jaxretro.cli.inspection import Problem, inspect_path
from jaxretro.core.origins import lacking_boundaries
from jaxretro.data import statistics
from jaxretro.data.dataset import find_splits

LAND = np.arange(20).reshape(5, 4) % 7 == 0
TEXT = "# für µ\nboundaries:\n  - periodic\n  - [wall, open]\nunits: {p: °C}\nscalars: {Ra: 1e6}\n"


def save(data, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    data.to_netcdf(path, engine="h5netcdf", **options)
    return path


@pytest.fixture
def runs(tmp_path):
    data = [flow(seed=2 * number) for number in range(10)]
    for number, run in enumerate(data, 1):
        save(run, tmp_path / f"run{number}.nc")
    return np.stack([stacked(run, "p", "q") for run in data])


@pytest.mark.parametrize(
    ("name", "encoding", "newline"),
    [("dataset.yaml", "utf-8-sig", "\r\n"), ("dataset.yml", "utf-16", "\r\n"), ("Dataset.yaml.txt", "utf-8", "\r")],
)
def test_however_an_editor_saved_it(tmp_path, name, encoding, newline):
    save(flow(), tmp_path / "a.nc")
    (tmp_path / name).write_text(TEXT, encoding=encoding, newline=newline)
    first = open_data(tmp_path / "a.nc")[0]
    assert (first.boundaries, first.scalars) == (((2, 2), (0, 1)), {"Ra": 1e6})
    assert first.dataset.attributes_of("p") == {"units": "°C"}
    (tmp_path / name).write_text("# nothing yet\n", encoding=encoding)
    assert open_data(tmp_path)[0].boundaries is None
    (tmp_path / name).write_text(TEXT, encoding="cp1252")
    with pytest.raises(InputError, match="save it as UTF-8"):
        open_data(tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"boundary": ["wall"]}, "did you mean boundaries"),
        ({"boundaries": ["wall"]}, "one for each of x, y"),
        ({"boundaries": {"x": "wall", "z": "wall"}}, "names z, but the choices are x, y"),
        ({"boundaries": ["wall", ["periodic", "wall"]]}, "must give y one type"),
        ({"boundaries": ["wall", "sticky"]}, "sticky"),
        ({"fields": ["r"]}, "names r, but the fields are p, q"),
        ({"axes": ["x", "z"]}, "`axes` lists x, z"),
        ({"dimensions": {"i": "x"}}, "names i"),
        ({"time": "clock"}, "names clock"),
        ({"mask": "p"}, "constant in time"),
        ({"scalars": {"Re": "reynolds"}}, "no array or attribute"),
        ({"scalars": {"Re": [1, 2]}}, "each of 1 trajectories"),
        ({"units": {"r": "m"}}, "names r"),
        ({"layout": "mine"}, "no layout 'mine'"),
        ({"files": "*.h5"}, "no files that match"),
        ({"splits": {"test": 1}}, "1 trajectories are too few"),
        ({"splits": {"by": "time", "test": 2}}, "together with `gap`"),
        ({"splits": {"by": "time", "test": 2, "gap": 3}}, "6 frames of .* too few"),
        ({"splits": {"test": ["b"]}}, "names b"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, keys, message):
    save(flow(), tmp_path / "a.nc")
    describe(tmp_path, **keys)
    with pytest.raises(InputError, match=message):
        open_data(tmp_path, "train")


def test_the_lines_that_a_model_asks_for_work(tmp_path):
    save(flow(), tmp_path / "a.nc")
    said = str(lacking_boundaries(open_data(tmp_path)[0], "Walrus"))
    assert str(tmp_path / "dataset.yaml") in said
    (tmp_path / "dataset.yaml").write_text(said.splitlines()[-1])
    assert open_data(tmp_path)[0].boundaries == ((2, 2), (0, 0))


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ({"val": 0.1, "test": 2}, [range(7), [7], [8, 9]]),
        ({"train": 0.75, "valid": 0.15, "test": 0.1}, [range(7), [7, 8], [9]]),
        ({"train": 3, "valid": 1, "test": 1}, [range(3), [8], [9]]),
        ({"valid": "run1", "test": ["run[23].nc"]}, [range(3, 10), [0], [1, 2]]),
    ],
)
def test_splits_by_trajectory(tmp_path, runs, splits, expected):
    describe(tmp_path, splits=splits)
    for split, numbers in zip(("train", "valid", "test"), expected, strict=True):
        assert_array_equal(frames_of(tmp_path, split), runs[list(numbers)])


def test_one_run_split_in_time_from_a_description_elsewhere(tmp_path):
    run = flow(24).assign(load=("time", np.arange(24.0)))
    save(run, tmp_path / "far/run.nc")
    (tmp_path / "mine.yaml").write_text("path: far/run.nc\nsplits: {by: time, gap: 2, valid: 3, test: 0.25}")
    for split, frames in {"train": slice(12), "valid": slice(14, 17), "test": slice(19, 24)}.items():
        (part,) = open_data(tmp_path / "mine.yaml", split)
        assert_array_equal(part.fields, stacked(run, "p", "q")[frames])
        assert_array_equal([part.time, part.varying_scalars["load"]], [run["time"][frames], run["load"][frames]])
    assert part.dataset.statistics["mean"]["p"] == pytest.approx(float(run["p"][:12].mean()), rel=1e-4)


def test_folders_and_names_are_splits(tmp_path):
    for seed, name in enumerate(["a/train/1.nc", "a/train/2.nc", "a/test/1.nc", "b/flow_train.nc", "b/flow_test.nc"]):
        save(flow(seed=2 * seed), tmp_path / name)
    assert find_splits(tmp_path / "a") == find_splits(tmp_path / "b") == ("train", "test")
    assert_array_equal(frames_of(tmp_path / "a", "valid", splits={"valid": 1}), frames_of(tmp_path / "a/train/2.nc"))
    with pytest.raises(InputError, match="gives test, which the data has already"):
        open_data(tmp_path / "a", "train", splits={"test": 1})
    save(flow(), tmp_path / "b/more.nc")
    with pytest.raises(InputError, match=r"more\.nc after none"):
        open_data(tmp_path / "b", "train")


def test_statistics_are_computed_once_and_never_stale(tmp_path, runs, monkeypatch):
    passes, compute = [], statistics.compute_statistics
    monkeypatch.setattr(statistics, "compute_statistics", lambda *given: passes.append(1) or compute(*given))

    def mean(**description):
        return open_data(tmp_path, "test", splits={"test": 4}, **description).origin.statistics["mean"]["p"]

    before = sorted(tmp_path.iterdir())
    assert mean() == mean(boundaries="wall") == pytest.approx(runs[:6, ..., 0].mean(), rel=1e-4)
    assert (len(passes), sorted(tmp_path.iterdir())) == (1, before)
    assert mean(fields={"p": "q"}) == pytest.approx(runs[:6, ..., 1].mean(), rel=1e-4)
    status = (tmp_path / "run1.nc").stat()
    with h5py.File(tmp_path / "run1.nc", "r+") as file:
        file["p"][...] += 6
    os.utime(tmp_path / "run1.nc", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert mean() == pytest.approx(runs[:6, ..., 0].mean() + 1, rel=1e-4)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "run1.nc")  # where nothing can be kept
    assert mean() == pytest.approx(runs[:6, ..., 0].mean() + 1, rel=1e-4)


def test_a_description_amends_the_well_and_sets_its_statistics_aside(tmp_path):
    values = normal(3, 4, 5, 6, 3) + np.arange(3).reshape(3, 1, 1, 1, 1)
    write_well(tmp_path, values, names=["p", "v_x", "v_y"], boundaries=["periodic", "wall"])
    describe(tmp_path, splits={"test": 1}, fields={"u": "v", "q": "p"}, axes=["y", "x"], boundaries={"y": "open"})
    (last,) = open_data(tmp_path, "test")
    assert (last.names, last.boundaries) == (("u_x", "u_y", "q"), ((1, 1), (2, 2)))
    assert_array_equal(last.fields, values[2].swapaxes(1, 2)[..., [1, 2, 0]].astype(np.float32))
    describe(tmp_path, splits={"test": 1})
    assert open_data(tmp_path, "test").origin.statistics["mean"]["p"] == pytest.approx(values[:2, ..., 0].mean())


def with_land(fill, **masks):
    data = flow().map(lambda field: field.where(np.broadcast_to(~LAND, field.shape), fill))
    return data.assign({name: (("x", "y"), mask.astype("i1")) for name, mask in masks.items()})


@pytest.mark.parametrize(
    ("data", "keys"),
    [
        (with_land(np.nan, mask=LAND), {}),
        (with_land(np.nan, sea_mask=~LAND), {"fields": ["p", "q"]}),
        (with_land(np.nan), {"fill_value": float("nan")}),
        (with_land(-999), {"fill_value": -999}),
        (with_land(0, rock=LAND), {"mask": "rock"}),
        (with_land(1e20, water=~LAND), {"mask": "not water", "fields": ["p", "q"]}),
    ],
)
def test_solid_cells_are_left_out_and_survive_a_copy(tmp_path, data, keys):
    save(data, tmp_path / "set/train/a.nc")
    describe(tmp_path / "set", boundaries="wall", units={"p": "Pa"}, symmetries={"flips": ["x"]}, **keys)
    expected = stacked(with_land(np.nan), "p", "q")
    write_well(tmp_path / "copy", open_data(tmp_path / "set", "train"))
    for name in ("set", "copy"):
        (trajectory,) = opened = open_data(tmp_path / name, "train")
        assert_array_equal(trajectory.solid, LAND)
        assert_array_equal(trajectory.fields, expected)
        assert standardising_binding(opened).channels[0].std == pytest.approx(np.nanstd(expected[..., 0]))
        assert (opened.origin.symmetries.flips, opened.origin.attributes_of("p")) == (("x",), {"units": "Pa"})
    said = list(inspect_path(tmp_path / "set", True))
    assert {"  Solid cells: 15.0%", "  Symmetries: flips of x"} <= set(said)
    assert said[0].endswith("in 1 file")
    assert not [line for line in said if isinstance(line, Problem) and "symmetry" not in line]


@pytest.mark.parametrize("frame", [0, 3])
@pytest.mark.parametrize(
    ("data", "keys"),
    [
        (flow(), {}),
        (flow(), {"fill_value": float("nan")}),
        (with_land(0, mask=LAND), {}),
        (with_land(np.nan, mask=LAND), {}),
        (with_land(np.nan, mask=LAND), {"fill_value": float("nan")}),
        (with_land(np.nan), {"fill_value": float("nan")}),
    ],
)
def test_nan_in_the_fluid_is_refused(data, keys, frame):
    data = data.copy(deep=True)
    data["q"][frame, 2, 2] = np.nan
    with pytest.raises(InputError, match=rf"q has non-finite .* frame {frame}|missing values in frame 0 where"):
        frames_of(data, **keys)


def test_each_trajectory_has_its_own_obstacle(tmp_path):
    masks, values = np.stack([np.zeros_like(LAND), LAND, LAND[::-1]]), normal(3, 4, 5, 4, 1)
    values[np.broadcast_to(masks[:, None], values.shape[:-1])] = np.nan
    common = {"names": ["p"], "boundaries": ["wall", "wall"], "constant_names": ["mask"]}
    write_well(
        tmp_path / "own",
        [Trajectory(each, constant_fields=mask[..., None], **common) for each, mask in zip(values, masks, strict=True)],
    )
    for _ in ("with its description", "by the mask alone"):
        assert_array_equal([each.solid for each in open_data(tmp_path / "own", "train")], masks)
        (tmp_path / "own/dataset.yaml").unlink(missing_ok=True)
    write_well(tmp_path / "arrays", values[1:2], constant_fields=LAND[..., None], **common)
    assert_array_equal(frames_of(tmp_path / "arrays", "train"), values[1:2])


def test_a_model_sees_a_mask_as_one_in_solid_cells_whichever_way_it_is_stored():
    for mask in (LAND, ~LAND):
        (trajectory,) = data = open_data(with_land(np.nan, mask=mask))
        assert_array_equal(trajectory.constant_fields[..., 0], mask)
        assert_array_equal(standardising_binding(data).read_constants(trajectory)[..., 0], LAND)
