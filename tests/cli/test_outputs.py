"""Results appear whole at any path, and take the place of nothing but earlier ones."""

import itertools
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from helpers import Extrapolator, as_vector, random_walks

from jaxretro import InputError, checkpoint, load, open_well, retrofit, save, write_well
from jaxretro._util.files import require_free, staged
from jaxretro._util.settings import read_yaml
from jaxretro.backbones.lola import Lola
from jaxretro.cli.commands import app
from jaxretro.converters import export
from jaxretro.core.trajectory import Boundary
from jaxretro.core.weights import copied
from jaxretro.data.writer import write_well_file
from jaxretro.evaluation import job, report, scoring
from jaxretro.forecast.netcdf import write_forecast

pytestmark = pytest.mark.usefixtures("one_device")

# Replaces the entries a and b, and takes a signal ahead of its nth renaming.
KILLED = """
import os, pathlib, signal, sys
from jaxretro._util.files import staged
path, left, rename = pathlib.Path(sys.argv[1]), int(sys.argv[2]), pathlib.Path.rename
def counted(*paths):
    global left
    if (left := left - 1) == -1:
        os.kill(os.getpid(), int(sys.argv[3]))
    return rename(*paths)
pathlib.Path.rename = counted
with staged(path, [path / "a", path / "b"]) as draft:
    draft.mkdir()
    for name in "ab":
        (draft / name).write_text("new")
"""


def files_in(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def command(*arguments):
    app(list(map(str, arguments)), standalone_mode=False)


def forecast(path, trajectory=None, **options):
    trajectory = trajectory or random_walks()[0]
    options = {"start": None, "steps": None, "members": None, "seed": 0} | options
    write_forecast(Extrapolator(trajectory.names), trajectory, path, **options)


@contextmanager
def files_limited_to(size):
    """Writes then fail as on a disk that fills up after the check for space."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_checkpoint_opens_at_any_path(tmp_path):
    pieces = [*"[]\\*? é流#\n'~", "[2]", "**", "{a,b}", "%20", "gs:", ".__lock", "$HOME", os.fsdecode(b"\xff")]
    rng, sim = np.random.default_rng(0), Extrapolator()
    names = [f"a{piece}" for piece in rng.permutation(pieces)] + ["".join(rng.choice(pieces, 3)) for _ in range(4)]
    for parts in zip(names[::2], names[1::2], strict=True):
        path = tmp_path.joinpath(*parts)
        save(sim, path)
        np.testing.assert_array_equal(as_vector(load(path, like=sim)), as_vector(sim), err_msg=ascii(path))


def test_a_checkpoint_that_would_not_open_replaces_none(tmp_path, monkeypatch):
    save(Extrapolator(), tmp_path / "model")
    before, write = files_in(tmp_path), checkpoint.ocp.Checkpointer.save

    def without_index(self, folder, *arguments):
        write(self, folder, *arguments)
        (folder / "manifest.ocdbt").unlink()

    monkeypatch.setattr(checkpoint.ocp.Checkpointer, "save", without_index)
    with pytest.raises((InputError, OSError)):
        save(Extrapolator(seed=1), tmp_path / "model", overwrite=True)
    assert files_in(tmp_path) == before


def test_a_checkpoint_refuses_a_model_with_other_settings(tmp_path):
    def model(**changes):
        sim = Extrapolator()
        for key, value in ({"step": 0.1, "activation": jax.nn.gelu, "sizes": (1, 2)} | changes).items():
            setattr(sim, key, value)
        return sim

    save(retrofit(model(), key=jax.random.key(0), features=4), tmp_path)
    assert load(tmp_path, like=model().with_precision("mixed").with_limits(member_chunk=1)).step == 0.1
    others = {"history_length": 3, "frames_per_call": 2, "step": 0.2, "activation": jax.nn.relu, "sizes": (1, 2, 3)}
    for key, value in others.items():
        with pytest.raises(InputError, match=f"another model: its .*{key}"):
            load(tmp_path, like=model(**{key: value}))
    with pytest.raises(InputError, match="other noise"):
        load(tmp_path, like=retrofit(model(), key=jax.random.key(0), features=4, blocks="half"))


def test_a_subclass_is_never_taken_for_its_parent(deterministic, tmp_path):
    class Damped(Lola):
        pass

    mine, longer = copied(deterministic.sim), copied(deterministic.sim)
    mine.__class__, longer.history_length = Damped, 2
    save(mine, tmp_path / "mine")
    assert type(load(tmp_path / "mine", like=mine)) is Damped
    save(deterministic.sim, tmp_path / "plain")
    for refused, message in [
        (lambda: load(tmp_path / "mine"), "like=model"),
        (lambda: load(tmp_path / "mine", like=deterministic.sim), "not a plain lola"),
        (lambda: export(mine, tmp_path / "out"), "Damped is of no family"),
        (lambda: load(tmp_path / "plain", like=longer), "its history_length is 1, not 2"),
        (lambda: save(longer, tmp_path / "out"), "differs from its config in history_length"),
    ]:
        with pytest.raises(InputError, match=message):
            refused()


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("arriving", ["notes", "a"])
def test_files_that_arrive_meanwhile_stay_and_so_does_the_result(tmp_path, earlier, arriving):
    out = tmp_path / "out"
    if earlier:
        out.mkdir()
        (out / "a").write_text("old")

    def write():
        with staged(out, [out / "a"] * earlier) as draft:
            draft.mkdir()
            (draft / "a").write_text("result")
            out.mkdir(exist_ok=True)
            (out / arriving).write_text("mine")

    if arriving == "a":
        with pytest.raises(InputError, match=r"The result is in .*out/new"):
            write()
        assert files_in(out) == {"a": b"mine", "new": False, "new/a": b"result"}
    else:
        write()
        assert files_in(out) == {"a": b"result", "notes": b"mine"}
    assert list(tmp_path.iterdir()) == [out]


def test_a_file_that_arrives_meanwhile_stays(tmp_path):
    with pytest.raises(InputError, match=r"f\.new\.nc"), staged(tmp_path / "f.nc", []) as draft:
        draft.write_text("result")
        (tmp_path / "f.nc").write_text("mine")
    assert files_in(tmp_path) == {"f.nc": b"mine", "f.new.nc": b"result"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_writer_killed_at_any_point_leaves_the_old_or_the_new(tmp_path, number):
    seen = set()
    for renamings in itertools.count():
        (out := tmp_path / str(renamings)).mkdir()
        for name in ("a", "b", "notes"):
            (out / name).write_text("old")
        environment = os.environ | {"PYTHONPATH": str(Path(checkpoint.__file__).parents[1])}
        if not subprocess.run(
            [sys.executable, "-c", KILLED, out, str(renamings), f"{number:d}"], env=environment
        ).returncode:
            break
        if number == signal.SIGKILL:  # it is for the next writer to clear up
            with pytest.raises(InputError, match="already exists"):
                require_free(out)
        found = files_in(out)
        assert found == {"a": found["a"], "b": found["a"], "notes": b"old"}
        seen.add(found["a"])
    assert seen == {b"old", b"new"}


def test_only_abandoned_scratch_folders_are_cleared(tmp_path):
    for name in (".partial-00000000-1-recent", ".partial-00000000-1-old", ".partial-of-a-user"):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (0, time.time() if "recent" in name else 0))
    with staged(tmp_path / "a") as outer:
        outer.touch()
        with staged(tmp_path / "b") as inner:
            inner.touch()
    assert set(files_in(tmp_path)) == {"a", "b", ".partial-00000000-1-recent", ".partial-of-a-user"}


def test_overwrite_replaces_a_forecast_and_no_input(deterministic, tmp_path):
    save(Extrapolator(), tmp_path / "model")
    shutil.copy(deterministic.file, tmp_path / "data.nc")
    (tmp_path / "link.nc").symlink_to("model/model.json")
    before = files_in(tmp_path)
    for name in ("data.nc", "link.nc", "model/model.json", "model/weights/manifest.ocdbt"):
        with pytest.raises(InputError, match="no forecast"):
            command("rollout", tmp_path / "model", tmp_path / "data.nc", "--out", tmp_path / name, "--overwrite")
    assert files_in(tmp_path) == before
    for seed in (0, 1):
        forecast(tmp_path / "f.nc", seed=seed, overwrite=True)
    assert xr.load_dataset(tmp_path / "f.nc").attrs["seed"] == 1


def test_a_full_disk_is_an_error_that_keeps_the_earlier_file(tmp_path):
    forecast(tmp_path / "f.nc")
    before, fields = files_in(tmp_path), np.stack([walk.fields for walk in random_walks(grid=(64,))])
    for size in (0, 1000, len(before["f.nc"]) - 1):
        with pytest.raises(OSError, match=r"too large.*f\.nc"), files_limited_to(size):
            forecast(tmp_path / "f.nc", overwrite=True)
        with pytest.raises(OSError, match=r"too large.*set"), files_limited_to(size):
            write_well(tmp_path / "new/set", fields, names=["u"], boundaries=["wall"])
    assert files_in(tmp_path) == before


def test_a_forecast_keeps_large_times_and_fields_named_like_coordinates(tmp_path):
    fields = {name: random_walks(1, 6)[0].fields[None, ..., 0] for name in ("x", "time")}
    layout = {"coordinates": {"x": np.arange(6.0)}, "boundaries": ((Boundary.WALL,) * 2,), "scalars": {}}
    write_well_file(tmp_path / "data.hdf5", "set", fields, time=1.7e9 + 10.0 * np.arange(6), **layout)
    forecast(tmp_path / "f.nc", open_well(tmp_path / "data.hdf5")[0], steps=6)
    written = xr.load_dataset(tmp_path / "f.nc")
    np.testing.assert_array_equal(written["time"], 1.7e9 + 10.0 * np.arange(2, 8))
    assert set(written.data_vars) == {"x_field", "time_field"}


def test_an_evaluation_resumes_and_destroys_nothing(tmp_path, monkeypatch):
    inputs, out = job.Inputs({"m": Extrapolator()}, random_walks(3, 4), ["a"] * 3, None, ""), tmp_path / "a/out"
    launched, launch = [], scoring._launch

    def run(**options):
        return job.run_evaluation(inputs, out, **{"members": 2, "perturbation": 0} | options)

    def interrupted_once(*arguments):
        launched.append(arguments[3])
        if launched == [0, 1, 2]:
            raise KeyboardInterrupt
        return launch(*arguments)

    monkeypatch.setattr(report, "_render", lambda *_: "page")
    monkeypatch.setattr(scoring, "_launch", interrupted_once)
    with pytest.raises(InputError, match="frames"):
        run(start=99)
    assert not files_in(tmp_path)

    out.mkdir(parents=True)
    for name, overwrite in itertools.product(("overall.csv", "by_lead.csv", "report.html"), (False, True)):
        (out / name).write_text("mine")
        with pytest.raises(InputError, match=f"{name} is no part of a report"):
            run(overwrite=overwrite)
        (out / name).unlink()

    (out / "by_hand.csv").write_text("mine")
    with pytest.raises(KeyboardInterrupt):
        run()
    resumed = run()
    assert launched.count(0) == 1
    xr.testing.assert_identical(run(overwrite=True).scores, resumed.scores)
    before = files_in(out)
    assert (before["by_hand.csv"], all(before.values())) == (b"mine", True)
    with pytest.raises(OSError, match="too large"), files_limited_to(2000):
        report.write_report(resumed, out, overwrite=True)
    assert files_in(out) == before


@pytest.mark.parametrize(
    "arguments",
    [
        "rollout a b --seed 1 --seed=2",
        "convert a b --jitter --no-jitter",
        "train adapt --out a steps=1 steps=2",
        "train adapt --out a --memory-gb 1 memory_gb=2",
        "simulate kolmogorov a --seed 1 seed=2",
        "demo 'data={grid: 8}' data.grid=16",
    ],
)
def test_a_repeated_option_is_refused(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="given twice"):
        command(*shlex.split(arguments))


def test_a_repeated_yaml_key_is_refused_but_for_one_that_is_merged_in(tmp_path):
    (path := tmp_path / "a.yaml").write_text("x: &x {a: 1}\ny: {<<: *x, a: 2}\n")
    assert read_yaml(path)["y"] == {"a": 2}
    path.write_text("x:\n  a: 1\n  'a': 2\n")
    with pytest.raises(InputError, match=r"key a is repeated in .*a\.yaml.*line 3"):
        read_yaml(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rollout base DATA --steps 1000000000", "no space left"),
        ("rollout base DATA --members 1000000", "4096"),
        ("evaluate base --data DATA --members 1000000", "4096"),
        ("retrofit base DATA --batch 100000000", "batch is 100000000"),
        ("retrofit base DATA --members 1000000", "members is 1000000"),
        ("retrofit base DATA rollout_members=1000000", "rollout_members is"),
        ("retrofit base DATA noise.features=100000000000", "weights alone"),
        ("train job.yaml model.transformer.width=1048576", "weights alone"),
        ("demo data.train=100000 data.frames=100000", "no space left"),
        ("demo model.transformer.width=1048576", "weights alone"),
        ("demo data.test=100000000", "test is 100000000"),
    ],
)
def test_an_absurd_size_is_refused_and_leaves_nothing(arguments, message, deterministic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=10**11)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    save(deterministic.sim, "base")
    Path("job.yaml").write_text(
        f"data: {deterministic.file}\nfamily: lola\nmodel: {{transformer: {{patch: [1, 8, 8]}}}}"
    )
    with pytest.raises(Exception, match=message):
        command(*(deterministic.file if word == "DATA" else word for word in arguments.split()), "--out", "out")
    assert not Path("out").exists()


def test_overwrite_spares_a_file_that_is_only_named_like_a_forecast(tmp_path):
    (path := tmp_path / "notes.nc").write_text("mine")
    with pytest.raises(InputError, match="is no forecast"):
        forecast(path, overwrite=True)
    assert path.read_text() == "mine"
