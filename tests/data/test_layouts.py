"""The known layouts, against what their writers were given."""

import pickle
import shutil

import h5py
import numpy as np
import pytest
from helpers import DATA
from layouts import describe, frames_of, hdf5, normal, pdegym
from numpy.testing import assert_array_equal

from jaxretro import InputError, open_data
from jaxretro._util.settings import shipped, shipped_names
from jaxretro.cli.inspection import inspect_path
from jaxretro.data.dataset import find_splits
from jaxretro.data.reading.layout import combined

DEDALUS = DATA / "dedalus"
VELOCITY = ("velocity_x", "velocity_y")
GAS = ("density", *VELOCITY, "pressure")


def test_every_shipped_layout_is_a_valid_description():
    for name in (name for file in shipped_names("layouts") for name in shipped(f"layouts/{file}")):
        assert combined(name, {}, name).when.arrays or combined(name, {}, name).when.name


@pytest.mark.parametrize(
    ("name", "key", "channels", "names", "picks", "counts"),
    [
        ("NS-PwC", "velocity", 3, (*VELOCITY, "tracer"), [0, 1, 2], (120, 240)),
        ("NS-SL", "velocity", 2, VELOCITY, [0, 1], (120, 240)),
        ("FNS-KF", "solution", 2, VELOCITY, [0, 1], (120, 240)),
        ("CE-RPUI", "data", 5, (*GAS, "energy"), [0, 1, 2, 3, 4], (120, 240)),
        ("GCE-RT", "solution", 6, (*GAS, "gravity"), [0, 1, 2, 3, 5], (100, 130)),
        ("ACE", "solution", None, ("u",), [0], (60, 240)),
    ],
)
def test_pdegym_with_its_splits(tmp_path, name, key, channels, names, picks, counts):
    values = normal(sum(counts) + 2, 2, channels or 1, 3, 4)
    path = pdegym(tmp_path / f"{name}.nc", **{key: values if channels else values[:, :, 0]})
    expected = np.moveaxis(values[:, :, picks], 2, -1)
    expected = expected.swapaxes(2, 3) if name == "NS-SL" else expected
    for split, part in zip(("train", "valid", "test"), np.split(expected, [2, -counts[1]]), strict=True):
        data = open_data(path, split)
        assert (data.name, data.names, len(data), data[0].axes) == (name, names, len(part), ("x", "y"))
        assert_array_equal([data[0].fields, data[-1].fields], part[[0, -1]])
        assert data[0].solid is None


def test_the_hubs_pieces_are_joined_in_the_order_of_their_names(tmp_path, caplog):
    folder, values, speed = tmp_path / "Wave-Layer", normal(11, 28, 2, 3, 4), normal(308, 3, 4)
    for number, piece in enumerate(values):
        pdegym(folder / f"solution_{number}.nc", solution=piece)
    pdegym(folder / "c_0.nc", c=speed)
    joined = np.concatenate(values[[0, 1, 10, *range(2, 10)]])
    assert_array_equal(frames_of(folder, "valid")[..., 0], joined[8:68])
    assert_array_equal(open_data(folder, "test")[-1].constant_fields[..., 0], speed[-1])
    assert "not the published splits" in caplog.text
    (folder / "solution_4.nc").rename(tmp_path / "solution_4.nc")
    with pytest.raises(InputError, match=r"pieces solution_4|different numbers"):
        open_data(folder, "test")
    pdegym(folder / "Wave-Layer.nc", solution=joined, c=speed)
    assert [path.name for path in open_data(folder, "test").paths] == ["Wave-Layer.nc"]


def test_part_of_pdegym_takes_splits_of_ones_own(tmp_path):
    values = normal(2, 3, 21, 5, 3, 4)
    for number, piece in zip((0, 2), values, strict=True):
        pdegym(tmp_path / f"data_{number}.nc", data=piece)
    with pytest.raises(InputError, match="lacks the pieces data_1"):
        open_data(tmp_path, "test")
    assert find_splits(tmp_path / "data_2.nc") == ()
    assert_array_equal(frames_of(tmp_path, "test", splits={"test": 1})[0], np.moveaxis(values[1, 2], 1, -1))


@pytest.mark.parametrize("grid", [(5,), (5, 4), (5, 4, 3)])
@pytest.mark.parametrize("samples", [(2,), ()])
def test_pdebench_flows(tmp_path, grid, samples):
    axes = "xyz"[: len(grid)]
    keys = ["density", "pressure", *(f"V{axis}" for axis in axes)]
    arrays = {key: normal(*samples, 3, *grid, seed=seed) for seed, key in enumerate(keys)}
    points = {f"{axis}-coordinate": np.linspace(0, 1, size) for axis, size in zip(axes, grid, strict=True)}
    path = hdf5(tmp_path / "a.hdf5", arrays | points | {"t-coordinate": np.arange(4) / 4}, {"eta": 0.5, "zeta": 2})
    last = open_data(path)[-1]
    assert last.names == ("density", "pressure", *(f"velocity_{axis}" for axis in axes))
    assert_array_equal(frames_of(path), np.stack(list(arrays.values()), -1).reshape(-1, *last.shape))
    assert (list(last.time), last.scalars, last.boundaries) == ([0, 0.25, 0.5], {"eta": 0.5, "zeta": 2}, None)
    assert_array_equal(last.coordinates["x"], points["x-coordinate"])


def test_pdebench_files_of_several_parameters(tmp_path):
    values = normal(2, 2, 3, 5)
    for nu, tensor in zip((2, 10), values, strict=True):
        arrays = {"tensor": tensor, "x-coordinate": np.arange(5), "t-coordinate": np.arange(4)}
        hdf5(tmp_path / f"1D_Burgers_Sols_Nu{nu}.hdf5", arrays, {"Nu": nu})
    assert_array_equal(frames_of(tmp_path)[..., 0], values.reshape(4, 3, 5))
    assert [each.scalars["Nu"] for each in open_data(tmp_path)] == [2, 2, 10, 10]


@pytest.mark.parametrize(
    ("name", "shape", "names"),
    [
        ("2D_rdb_NA_NA", (5, 4, 1), ("height",)),
        ("2D_diff-react_NA_NA", (5, 4, 2), ("activator", "inhibitor")),
        ("renamed", (5, 4, 2), ("data_0", "data_1")),
        ("1D_diff-sorp_NA_NA", (5, 1), ("u",)),
    ],
)
def test_pdebench_groups(tmp_path, name, shape, names):
    values, arrays = normal(3, 6, *shape), {}
    for number, run in enumerate(values):
        points = {
            f"{number:04}/grid/{axis}": np.arange(size) / 2 for axis, size in zip("txy", run.shape[:-1], strict=False)
        }
        arrays |= {f"{number:04}/data": run} | points
    path = hdf5(tmp_path / f"{name}.h5", arrays, compression="lzf")
    assert_array_equal(frames_of(path), values)
    assert (open_data(path).names, open_data(path)[2].interval) == (names, 0.5)


def test_pdebench_incompressible_as_far_as_it_was_written(tmp_path):
    arrays = {"velocity": normal(2, 4, 5, 3, 2), "particles": normal(2, 4, 5, 3, 1), "force": normal(2, 5, 3, 2)}
    times = {"t": np.float32([[0, 1, 2, 0], [0, 2, 4, 0]])}
    last = open_data(hdf5(tmp_path / "a.h5", arrays | times, {"latestIndex": 2}, compression="lzf", shuffle=True))[1]
    assert (last.names, last.constant_names, last.interval) == ((*VELOCITY, "particles"), ("force_x", "force_y"), 2)
    assert_array_equal(last.fields, np.concatenate([arrays["velocity"], arrays["particles"]], -1)[1, :3])
    assert_array_equal(last.constant_fields, arrays["force"][1])


def test_pdearena_with_a_split_in_each_file(tmp_path):
    expected = {}
    for seed, split in enumerate(("train", "valid", "test")):
        values = expected[split] = normal(2, 3, 5, 4, 3, seed=seed)
        arrays = {key: values[..., index].astype(float) for index, key in enumerate(("u", "vx", "vy"))}
        arrays |= {key: np.tile(1.5 * np.arange(size), (2, 1)) for key, size in zip("txy", (3, 5, 4), strict=True)}
        arrays |= {key: np.array([0.25, 0.5]) for key in ("dt", "dx", "dy", "buo_y")}
        for name in (f"named/NavierStokes2D_{split}_{seed}_0.5.h5", f"bare/{seed}.h5"):
            hdf5(tmp_path / name, {f"{split}/{key}": each for key, each in arrays.items()})
    for folder in ("named", "bare"):
        for split, values in expected.items():
            assert_array_equal(frames_of(tmp_path / folder, split), values)
    last = open_data(tmp_path / "bare/2.h5", "test")[1]
    assert (last.names, last.scalars, last.interval) == (("smoke", *VELOCITY), {"buo_y": 0.5}, 1.5)


def test_steady_data_is_refused_as_such(tmp_path):
    darcy = hdf5(tmp_path / "darcy.hdf5", {"tensor": normal(2, 1, 4, 4), "nu": normal(2, 4, 4)})
    helmholtz = hdf5(tmp_path / "H.h5", {f"Sample_0/{key}": normal(4, 4) for key in ("a", "bc", "u")})
    airfoil, other = (
        pdegym(tmp_path / f"{name}.nc", solution=normal(3, size, 4, 4)) for name, size in {"SE-AF": 2, "a": 1}.items()
    )
    for path in (darcy, helmholtz, airfoil, other, pdegym(tmp_path / "b.nc", u=normal(3, 4, 4))):
        with pytest.raises(InputError, match="steady"):
            open_data(path)


def tasks(path, count):
    with h5py.File(path) as file:
        arrays = [file["tasks"][key][:count].reshape(count, -1, 8, 6) for key in ("buoyancy", "strain", "velocity")]
        return np.moveaxis(np.concatenate(arrays, 1), 1, -1).astype(np.float32), file["tasks/variance"][:count, 0, 0]


def test_a_dedalus_run_with_a_restart(tmp_path):
    run = shutil.copytree(DEDALUS / "run", tmp_path / "run")
    (run / "run_s3.h5").rename(run / "run_s10.h5")  # it starts where run_s2.h5 does, and replaces it
    data = open_data(run)
    (trajectory,) = data
    fields, variance = map(np.concatenate, zip(tasks(run / "run_s1.h5", 3), tasks(run / "run_s10.h5", 3), strict=True))
    assert data.names == ("buoyancy", "strain_xx", "strain_xz", "strain_zx", "strain_zz", "velocity_x", "velocity_z")
    assert_array_equal(trajectory.fields, fields)
    assert_array_equal(pickle.loads(pickle.dumps(data))[0][1::2].fields, fields[1::2])
    assert_array_equal(trajectory.varying_scalars["variance"], variance.astype(np.float32))
    np.testing.assert_allclose(trajectory.time, np.arange(6) / 10, atol=2e-4)
    np.testing.assert_allclose(trajectory.coordinates["z"], (1 - np.cos((np.arange(6) + 0.5) * np.pi / 6)) / 2)
    profile = open_data(run, fields=["profile", "buoyancy"])[0].fields
    np.testing.assert_allclose(profile[:, 0, :, 0], profile[..., 1].mean(axis=1), atol=1e-6)


def test_dedalus_runs_in_folders_and_splits(tmp_path):
    for name in ("train/a/snapshots", "train/b/snapshots", "val/c"):
        shutil.copytree(DEDALUS / "run", tmp_path / name)
    describe(tmp_path, boundaries=["periodic", "wall"], scalars={"Ra": {"a": 1, "[bc]": 2}})
    describe(tmp_path / "val/c", scalars={"Pr": 7})
    assert [each.scalars for each in open_data(tmp_path, "train")] == [{"Ra": 1}, {"Ra": 2}]
    alone = open_data(tmp_path / "val/c")[0]
    assert (alone.scalars, alone.boundaries) == ({"Ra": 2, "Pr": 7}, ((2, 2), (0, 0)))
    assert len(alone.dataset.split("train")) == 2
    shutil.copytree(DEDALUS / "three", tmp_path / "train/a/checkpoints")
    with pytest.raises(InputError, match=r"fields differ.*choose `files`"):
        open_data(tmp_path, "train")
    describe(tmp_path, files=["snapshots", "c"])
    said = "\n".join(inspect_path(tmp_path, False))
    for line in ("1 trajectory of 6 frames", "Layout: dedalus", "x, z (uneven)", "Left out: tasks/profile"):
        assert line in said


def test_dedalus_coefficients_third_components_and_process_files(tmp_path):
    with pytest.raises(InputError, match=r"(?s)velocity is stored as spectral coefficients.*fields: \[buoyancy\]"):
        open_data(DEDALUS / "spectral")
    assert open_data(DEDALUS / "three").names == (*VELOCITY, "velocity_z")
    run = shutil.copytree(DEDALUS / "virtual", tmp_path / "virtual")
    assert_array_equal(frames_of(run), frames_of(DEDALUS / "spectral", fields=["buoyancy"]))
    shutil.rmtree(run / "virtual_s1")
    with pytest.raises(InputError, match=r"virtual_s1_p0\.h5, which is missing"):
        open_data(run)
