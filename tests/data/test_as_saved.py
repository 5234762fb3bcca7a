"""Data as people happen to save, name and describe it."""

import numpy as np
import pytest
import xarray as xr
import zarr
from layouts import describe, flow, frames_of, hdf5, normal, pdegym, stacked
from numpy.testing import assert_array_equal

from jaxretro import InputError, open_data, standardising_binding
from jaxretro.data.augmentation import augmentation_for
from jaxretro.data.dataset import find_splits
from jaxretro.data.symmetry_check import contradictions


def save_runs(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        flow(seed=number).to_netcdf(folder / name, engine="scipy")


def test_zeros_in_a_zarr_2_store_are_values(tmp_path):
    values, group = normal(4, 5, 3), zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    values[..., 0] = 0  # as at a wall
    for name, array, dims in [("u", values, ["time", "x", "y"]), ("time", np.arange(4.0), ["time"])]:
        group.create_array(name, data=array, attributes={"_ARRAY_DIMENSIONS": dims})
    (trajectory,) = open_data(tmp_path / "a.zarr")
    assert_array_equal(trajectory.fields[..., 0], values)
    assert_array_equal(trajectory.time, np.arange(4))


@pytest.mark.parametrize("names", [("training/a", "testing/a"), ("TrainData", "TestData"), ("trainset", "testset")])
def test_other_spellings_of_splits(tmp_path, names):
    save_runs(tmp_path, *(f"{name}.nc" for name in names))
    assert find_splits(tmp_path) == ("train", "test")
    assert_array_equal(frames_of(tmp_path, "test")[0], stacked(flow(seed=1), "p", "q"))
    assert_array_equal(frames_of(tmp_path / f"{names[1]}.nc", "test"), frames_of(tmp_path, "test"))


def test_a_lone_test_file_is_not_trained_on_unasked(tmp_path):
    save_runs(tmp_path, "run1.nc", "run2.nc", "test.nc")
    with pytest.raises(InputError, match=r'splits: \{test: \["test.nc"\]\}'):
        open_data(tmp_path)
    assert len(open_data(tmp_path, splits=None)) == 3
    describe(tmp_path, splits={"test": ["test.nc"]})
    assert len(open_data(tmp_path, "train")) == 2
    assert len(open_data(tmp_path / "run1.nc")) == 1  # the splits are the folder's


def test_pieces_take_the_nearest_name(tmp_path):
    folder = pdegym(tmp_path / "NS-Sines" / "NS-SL" / "velocity_0.nc", velocity=normal(2, 3, 2, 4, 4)).parent
    assert open_data(folder).layout == "pdegym/NS-SL"


def test_a_file_for_each_frame(tmp_path):
    data = flow(frames=11).assign(mask=(("x", "y"), np.zeros((5, 4))))
    for frame in range(11):
        data.isel(time=frame).to_netcdf(tmp_path / f"out{frame}.nc", engine="scipy")
        np.save(tmp_path / f"out{frame}.npy", data.p[frame])
    with pytest.raises(InputError, match="join: time"):
        open_data(tmp_path)
    (trajectory,) = open_data(tmp_path, join="time")
    assert_array_equal(trajectory[1::3].fields, stacked(data, "p", "q")[1::3])
    assert (trajectory.interval, trajectory.constant_names, trajectory.varying_scalars) == (0.5, ("mask",), {})
    assert_array_equal(frames_of(tmp_path, files="*.npy", join="time", dimensions=["x", "y"])[0], stacked(data, "p"))


def test_a_list_of_times_is_found_by_its_name(tmp_path):
    data, dimensions = flow(), ["time", "x", "y"]
    arrays = {"p": data.p.values, "t": data.time.values, "y": data.y.values}
    for name, values in arrays.items():
        np.save(tmp_path / f"{name}.npy", values)
    for (trajectory,) in [
        open_data(tmp_path, join="fields", dimensions=dimensions),
        open_data(hdf5(tmp_path / "a.h5", arrays), dimensions=dimensions),
        open_data(data.assign_coords(step=("time", np.arange(6))).swap_dims(time="step")),
    ]:
        assert (trajectory.interval, trajectory.varying_scalars) == (0.5, {})
        assert_array_equal(trajectory.coordinates["y"], data.y)


def test_no_field_is_dropped_or_mirrored_in_silence(tmp_path):
    data = flow().assign(v=(("time", "x", "y", "k"), normal(6, 5, 4, 2)))
    with pytest.raises(InputError, match=r"dimensions: \{k: component\}"):
        open_data(data)
    assert open_data(data, dimensions={"k": "component"}).names == ("p", "q", "v_x", "v_y")
    assert open_data(data, fields=["p"]).names == ("p",)
    save_runs(tmp_path, "a.nc")
    flow().isel(y=slice(None, None, -1)).to_netcdf(tmp_path / "b.nc", engine="scipy")
    with pytest.raises(InputError, match="y in opposite directions"):
        open_data(tmp_path)


def test_tabs_backslashes_and_lone_names(tmp_path):
    save_runs(tmp_path, "runs/a.nc")
    text = "path:\t.\\runs\\a.nc\t\nboundaries:\n\t- periodic\n\t-\xa0wall\nsymmetries: {rolls: x}\n"
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8")
    (trajectory,) = open_data(tmp_path / "mine.yaml")
    assert (trajectory.boundaries, trajectory.dataset.symmetries.rolls) == (((2, 2), (0, 0)), ("x",))


def test_intervals_are_compared_in_one_unit():
    def every(step):  # xarray counts each in the longest unit that fits
        return open_data(flow().assign_coords(time=xr.date_range("2000", periods=6, freq=step)))

    binding = standardising_binding(every("6h"))
    assert [binding.paced(every(step)[0]).time_stride for step in ("6h", "90min")] == [1, 4]
    with pytest.raises(InputError, match="144 hours apart"):
        binding.paced(every("6D")[0])


@pytest.mark.parametrize("names", [("u", "v"), ("wind_0", "wind_1"), ("velocity_x", "velocity_y"), ("u_10m", "v_10m")])
def test_a_flip_asks_about_vectors_in_the_order_of_the_axes(names):
    data = flow().rename(p=names[0], q=names[1], x="lat", y="lon").drop_vars("lon")
    with pytest.raises(InputError, match=rf"vectors: \[\[{names[1]}, {names[0]}\]\]"):
        augmentation_for("symmetries", open_data(data, symmetries={"flips": ["lon"]})[0])


def test_land_does_not_contradict_a_symmetry():
    land = np.arange(64).reshape(8, 8) < 3
    values = np.where(land, np.nan, normal(6, 8, 8, 8))
    data = xr.Dataset({"p": (("run", "time", "x", "y"), values)}, {"is_land": (("x", "y"), land)})
    described = {"boundaries": "periodic", "symmetries": {"rolls": "all", "flips": "all"}}
    assert list(contradictions(open_data(data, **described))) == []
    assert list(contradictions(open_data(data + xr.DataArray(np.arange(8), dims="x"), **described)))


def test_groups_as_frames_and_as_runs(tmp_path):
    data = flow(frames=11)
    arrays = {f"step{frame}/{name}": data[name].values[frame] for frame in range(11) for name in ("p", "time")}
    (trajectory,) = open_data(hdf5(tmp_path / "a.h5", arrays), groups="step*", dimensions=["x", "y"], join="time")
    assert_array_equal(trajectory.fields, stacked(data, "p"))
    assert_array_equal(trajectory.time, data.time)
    for version in (2, 3):
        for run in range(2):
            flow(seed=run).to_zarr(
                tmp_path / f"{version}.zarr", group=f"run{run}", zarr_format=version, consolidated=False
            )
        assert_array_equal(frames_of(tmp_path / f"{version}.zarr")[1], stacked(flow(seed=1), "p", "q"))


def test_a_piece_of_a_run_has_no_test_split_of_its_own(tmp_path):
    for piece in range(2):
        flow(start=6 * piece).to_netcdf(tmp_path / f"{piece}.nc", engine="scipy")
    describe(tmp_path, join="time", splits={"by": "time", "gap": 1, "test": 2})
    assert (find_splits(tmp_path), find_splits(tmp_path / "0.nc")) == (("train", "test"), ())


@pytest.mark.parametrize(("fill", "is_solid"), [(-9999, True), (1e20, True), (0, False), (280, False)])
def test_a_fill_value_that_only_a_mask_declares(fill, is_solid):
    sea = xr.DataArray(np.arange(20).reshape(5, 4) > 5, dims=("x", "y"))
    (trajectory,) = open_data((flow() + 280).where(sea, fill).assign(mask=sea))
    assert_array_equal(np.isnan(trajectory.fields).any(axis=(0, -1)), ~sea & is_solid)


def test_one_of_several_files_takes_no_test_split_from_the_folders_training_data(tmp_path):
    for name in "ab":
        xr.concat([flow(seed=seed) for seed in range(3)], "run").to_netcdf(tmp_path / f"{name}.nc", engine="scipy")
    describe(tmp_path, splits={"test": 1})
    with pytest.raises(InputError, match=r"path: a\.nc"):
        open_data(tmp_path / "a.nc", "test")
    (tmp_path / "a.yaml").write_text("path: a.nc\nsplits: {test: 1}")
    assert [len(open_data(path, "train")) for path in (tmp_path, tmp_path / "a.yaml")] == [5, 2]
