"""NetCDF, Zarr, xarray, plain HDF5 and NumPy files."""

import itertools
import tracemalloc

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from layouts import describe, flow, frames_of, hdf5, normal, stacked
from numpy.testing import assert_array_equal

from jaxretro import InputError, open_data

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:numpy.ndarray size")

WRITERS = {
    "netcdf4": lambda data, path: data.to_netcdf(path, engine="netcdf4"),
    "h5netcdf": lambda data, path: data.to_netcdf(path, engine="h5netcdf", unlimited_dims=["time"]),
    "netcdf3": lambda data, path: data.to_netcdf(
        path, engine="netcdf4", format="NETCDF3_64BIT", unlimited_dims=["time"]
    ),
    "netcdf5": lambda data, path: data.to_netcdf(path, engine="netcdf4", format="NETCDF3_64BIT_DATA"),
    "zarr2": lambda data, path: data.to_zarr(path, zarr_format=2),
    "zarr3": lambda data, path: data.to_zarr(path, zarr_format=3),
}


def ocean():
    """Packed, with land, dates, bounds and two members."""
    values = normal(6, 2, 5, 4)
    values[..., 1:3, 2] = np.nan
    dates = np.datetime64("2001-02-03", "ns") + np.arange(6) * np.timedelta64(6, "h")
    data = xr.Dataset(
        {
            "sst": (("time", "member", "lat", "lon"), 280 + values, {"units": "K", "long_name": "Temperature"}),
            "ssh": (("time", "lon", "member", "lat"), values.transpose(0, 3, 1, 2)),
            "depth": (("lat", "lon"), values[0, 0]),
            "wind": ("member", [1.0, 2.0]),
            "time_bounds": (("time", "ends"), np.stack([dates, dates], -1)),
        },
        {
            "time": ("time", dates, {"bounds": "time_bounds"}),
            "lat": ("lat", np.arange(5.0), {"units": "degrees_north"}),
        },
    )
    data["sst"].encoding = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 280.0, "_FillValue": -32767}
    data["time"].encoding = {"units": "hours since 2001-02-01", "calendar": "standard", "dtype": "float64"}
    return data


@pytest.mark.parametrize("kind", WRITERS)
def test_named_dimensions_read_as_xarray_decodes_them(tmp_path, kind):
    WRITERS[kind](ocean(), path := tmp_path / ("a.zarr" if "zarr" in kind else "a.nc"))
    with xr.open_dataset(path) as theirs:
        expected = stacked(theirs.transpose("member", "time", "lat", "lon", ...), "sst", "ssh")
        for source in (path, tmp_path, theirs):
            data = open_data(source, fields=["sst", "ssh", "depth"], axes=["lat", "lon"])
            assert_array_equal([each.fields for each in data], expected)
            assert_array_equal(data[1][1:5:3].fields, expected[1, 1:5:3])
            assert_array_equal(data[1].solid, np.isnan(expected[0, 0, ..., 0]))
            assert_array_equal(data[1].constant_fields[..., 0], theirs["depth"])
            assert (data[1].scalars, data[1].time[0], data[1].interval) == ({"wind": 2}, 48, 6)
            assert data.origin.attributes_of("sst") == {"units": "K", "long_name": "Temperature"}
            assert data.origin.attributes_of("time") == {"units": "hours since 2001-02-01", "calendar": "standard"}
    assert (set(open_data(path).names), open_data(path).constant_names) == ({"sst", "ssh"}, ("depth",))


@pytest.mark.parametrize("order", list(itertools.permutations(["time", "x", "y"])), ids="-".join)
def test_any_order_of_dimensions(tmp_path, order):
    whole = xr.Dataset({"u": (("time", "x", "y"), normal(9, 20, 7))})
    whole.transpose(*order).to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    for source in (tmp_path, whole.transpose(*order)):
        assert open_data(source)[0].axes == tuple(dim for dim in order if dim != "time")
        assert_array_equal(open_data(source, axes=["x", "y"])[0][2:8:2].fields, stacked(whole, "u")[2:8:2])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (1, 1, 5, 4, 2)},
        {"chunks": (1, 1, 3, 3, 1), "dtype": ">f8"},
        {"chunks": (2, 4, 2, 4, 2), "compression": "gzip", "shuffle": True},
        {"chunks": (1, 3, 5, 4, 2), "compression": "gzip", "dtype": "f8"},
        {"chunks": (1, 2, 5, 4, 2), "compression": "lzf"},
        {"chunks": (1, 2, 5, 4, 2), "compression": "lzf", "shuffle": True},
        {"chunks": (1, 7, 5, 4, 2), "fletcher32": True},
    ],
)
def test_every_window_of_every_kind_of_storage(tmp_path, options):
    values = normal(3, 7, 5, 4, 2)
    values[:, :2] = values[:, :2].round()  # some chunks compress, and others not
    data = open_data(
        hdf5(tmp_path / "a.h5", {"u": values}, **options), dimensions=["trajectory", "time", "x", "y", "channel"]
    )
    for start, stop, step in itertools.product(range(7), (3, 7), (1, 2, 5)):
        assert_array_equal(data[2][start:stop:step].fields, values[2, start:stop:step])


def test_a_damaged_chunk_and_a_cut_file_are_refused(tmp_path):
    path = hdf5(tmp_path / "a.h5", {"u": normal(3, 50, 40)}, compression="gzip", chunks=(1, 50, 40))
    with h5py.File(path) as file:
        place = file["u"].id.get_chunk_info(1)
    with path.open("r+b") as file:
        file.seek(place.byte_offset + place.size - 3)
        file.write(b"abc")
    with pytest.raises(InputError, match="u cannot be read"):
        frames_of(path, dimensions=["time", "x", "y"])
    np.save(tmp_path / "b.npy", normal(3, 50, 40))
    flow(50).to_netcdf(tmp_path / "c.nc", engine="scipy")
    for cut in (tmp_path / "b.npy", tmp_path / "c.nc"):
        cut.write_bytes(cut.read_bytes()[:-1000])
        with pytest.raises(InputError, match="cannot be opened as a whole"):
            open_data(cut)


@pytest.mark.parametrize("order", "CF")
def test_numpy_files(tmp_path, order):
    values = normal(11, 6, 3, 20, 4)
    for number, run in enumerate(values):
        np.save(tmp_path / f"run_{number}.npy", np.asarray(run, np.float64, order))
    describe(
        tmp_path,
        dimensions=["time", "channel", "x", "z"],
        channels=["v_x", None, "v_z"],
        time=0.5,
        coordinates={"x": 2},
    )
    assert_array_equal(frames_of(tmp_path), np.moveaxis(values[:, :, ::2], 2, -1))
    last = open_data(tmp_path)[-1]
    assert (last.names, last.interval, last.coordinates["x"][1]) == (("v_x", "v_z"), 0.5, 2)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_pickles_and_archives_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([Trap()]), allow_pickle=True)
    np.savez(tmp_path / "b.npz", u=normal(3, 4))
    for name, message in {"a.npy": "array of numbers", "b.npz": "unzip it"}.items():
        with pytest.raises(InputError, match=message):
            open_data(tmp_path / name)


def test_files_that_are_pieces_in_time_or_hold_one_field_each(tmp_path):
    whole = flow(9)
    whole["time"] = np.datetime64("2000-01-01", "ns") + np.arange(9) * np.timedelta64(1, "D")
    for (name, frames), field in itertools.product({"jan": slice(4), "feb": slice(4, 9)}.items(), "pq"):
        whole[[field]].isel(time=frames).to_netcdf(
            tmp_path / f"{field}_{name}.nc", engine="h5netcdf"
        )  # each from its start
    with pytest.raises(InputError, match="the fields differ"):
        open_data(tmp_path)
    (trajectory,) = open_data(tmp_path, join="time")
    assert_array_equal(trajectory.fields, stacked(whole, "p", "q"))
    assert_array_equal(np.diff(trajectory.time), 1)
    later, earlier = open_data(tmp_path, files="p_*")
    assert later.time[0] - earlier.time[0] == 4
    for field in "pq":
        np.save(tmp_path / f"{field}.npy", whole[field])
    assert_array_equal(
        frames_of(tmp_path, files="*.npy", join="fields", dimensions=["time", "x", "y"])[0], trajectory.fields
    )


def test_other_calendars_labelled_channels_levels_and_sweeps():
    dates = xr.date_range("2000-02-27", periods=3, calendar="noleap", use_cftime=True)
    values = normal(2, 3, 2, 5, 4)
    data = xr.Dataset(
        {"a": (("Re", "time", "field", "x", "y"), values)}, {"time": dates, "field": ["p", "q"], "Re": [10, 20]}
    )
    last = open_data(data, dimensions={"Re": "trajectory"})[1]
    assert (last.names, last.scalars, list(last.time)) == (("p", "q"), {"Re": 20}, [0, 1, 2])
    assert last.dataset.attributes_of("time")["calendar"] == "noleap"
    levels = data.isel(Re=0).rename(field="level").assign_coords(level=[500, 850])
    assert open_data(levels).grid == (2, 5, 4)
    assert open_data(levels, dimensions={"level": "channel"}).names == ("a_500", "a_850")
    assert open_data(levels.rename(level="component").drop_vars("component")).names == ("a_x", "a_y")


@pytest.mark.parametrize("kind", ["netcdf3", "netcdf4"])
def test_lone_numbers_are_scalars_and_letters_name_channels(tmp_path, kind):
    data = flow().to_dataarray("field").to_dataset(name="state").assign(Re=100.0).assign_coords(height=2.0)
    WRITERS[kind](data.transpose("time", ...), tmp_path / "a.nc")
    (trajectory,) = open_data(tmp_path)
    assert (trajectory.names, trajectory.scalars) == (("p", "q"), {"Re": 100, "height": 2})
    assert_array_equal(trajectory.fields, stacked(flow(), "p", "q"))


def test_a_zarr_store_with_a_group_for_each_split(tmp_path):
    for seed, split in enumerate(("train", "test")):
        flow(seed=2 * seed).to_zarr(tmp_path / "a.zarr", group=split)
    assert_array_equal(frames_of(tmp_path / "a.zarr", "test")[0], stacked(flow(seed=2), "p", "q"))


def test_frames_that_netcdf_never_got_are_refused(tmp_path):
    for kind in ("NETCDF4", "NETCDF3_CLASSIC"):
        with netCDF4.Dataset(tmp_path / f"{kind}.nc", "w", format=kind) as file:
            dims = [file.createDimension(name, 4) for name in ("time", "x")]
            file.createVariable("u", "f4", dims)[:3] = 1
        with pytest.raises(InputError, match="first at frame 3"):
            frames_of(tmp_path / f"{kind}.nc")


def test_fields_on_different_grids_are_chosen_among():
    data = flow().assign(u=(("time", "xu", "y"), normal(6, 6, 4)), mean=(("time", "y"), normal(6, 4)))
    with pytest.raises(InputError, match=r"(?s)different grids.*fields: \[p, q\]"):
        open_data(data)
    assert [open_data(data, fields=[name]).grid for name in ("p", "u", "mean")] == [(5, 4), (6, 4), (4,)]


@pytest.mark.parametrize(
    ("arrays", "shape"),
    [
        ({"w": (7, 12, 10), "t": (7,), "x": (12,), "other": (2, 2)}, (1, 7, 12, 10, 1)),
        ({"a/u": (3, 7, 12, 10), "a/v": (3, 7, 12, 10), "depth": (12, 10)}, (3, 7, 12, 10, 2)),
        ({"u": (3, 7, 12, 10, 2)}, (3, 7, 12, 10, 2)),
        ({"u": (3, 7, 2, 12, 10)}, (3, 7, 12, 10, 2)),
        ({"u": (7, 12, 10, 3)}, (1, 7, 12, 10, 3)),
        ({"u": (7, 2, 12, 10)}, (1, 7, 12, 10, 2)),
        ({"u": (12, 10, 7), "time": (7,)}, (1, 7, 12, 10, 1)),
        ({"run1/u": (7, 12), "run2/u": (7, 12)}, (2, 7, 12, 1)),
        ({"train/u": (7, 12, 10)}, (1, 7, 12, 10, 1)),
        (("case_number", "when", "row", "column"), (3, 7, 12, 10, 1)),
        (("Re", "time", "x", "y"), (3, 7, 12, 10, 1)),
        ((3, 7, 12, 10), (3, 7, 12, 10, 1)),
    ],
)
def test_an_unknown_layout_gets_a_draft_that_works(tmp_path, arrays, shape):
    if isinstance(arrays, dict):
        hdf5(tmp_path / "a.h5", {key: normal(*each) for key, each in arrays.items()})
    elif isinstance(arrays[0], str):
        xr.Dataset({"u": (arrays, normal(*shape[:-1]))}).to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    else:
        np.save(tmp_path / "a.npy", normal(*arrays))
    with pytest.raises(InputError, match=r"(?s)layout is unknown.*12.*: float32") as error:
        open_data(tmp_path, "train")
    (tmp_path / "dataset.yaml").write_text(str(error.value).split("\n\n")[1])
    assert frames_of(tmp_path, "train").shape == shape


def test_only_a_window_of_a_long_file_is_read(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (4000, 64, 64))
    tracemalloc.start()
    window = open_data(tmp_path, dimensions=["time", "x", "y"])[0][2000:2004].fields
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert window.shape == (4, 64, 64, 1)
    assert peak < 200 * window[0].nbytes
