"""The Dedalus script's resuming, with a stand-in for the solver."""

import shutil
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
from helpers import DATA

import jaxretro


def test_it_resumes_and_leaves_a_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    spec = spec_from_file_location("script", Path(__file__).parents[2] / "scripts/rayleigh_benard.py")
    spec.loader.exec_module(script := module_from_spec(spec))
    seeds = []

    def solve(folder, seed, frames):
        shutil.copytree(DATA / "dedalus/run", folder)
        seeds.append(tuple(seed))
        if len(seeds) == 2:
            raise KeyboardInterrupt

    def run(options="", installed=True):
        monkeypatch.setattr(script, "find_spec", lambda _: installed)
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path), *f"--train 2 --valid 1 --test 1 {options}".split()])
        script.main()

    script.solve = solve
    with pytest.raises(SystemExit, match="needs Dedalus"):
        run(installed=False)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert len(jaxretro.open_data(tmp_path, "train")) == 1
    with pytest.raises(SystemExit, match="other settings"):
        run("--seed 1")
    run()
    assert seeds == [(0, 0, 0), (0, 0, 1), (0, 0, 1), (0, 1, 0), (0, 2, 0)]
    (trajectory,) = jaxretro.open_data(tmp_path, "test")
    assert (trajectory.boundaries, trajectory.dataset.symmetries.flips) == (((2, 2), (0, 0)), ("x",))
