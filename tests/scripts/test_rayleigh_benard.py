"""The Dedalus script's resuming and writing, with a stand-in for the solver."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import numpy as np
import pytest

import jaxretro


def test_it_resumes_across_two_environments_and_writes_a_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    spec = spec_from_file_location("script", Path(__file__).parents[2] / "scripts/rayleigh_benard.py")
    spec.loader.exec_module(script := module_from_spec(spec))
    seeds = []

    def solve(seed, frames):
        seeds.append(tuple(seed))
        return np.random.default_rng(seed).random((frames, 64, 32, 4), np.float32)

    def run(installed, options):
        monkeypatch.setattr(script, "find_spec", lambda name: name == installed)
        monkeypatch.setattr(
            sys, "argv", ["", str(tmp_path / "rb"), *f"--frames 3 --valid 1 --test 1 {options}".split()]
        )
        script.main()

    script.solve = solve
    run("dedalus", "--train 1")
    with pytest.raises(SystemExit, match="needs Dedalus"):
        run("jaxretro", "--train 2")
    with pytest.raises(SystemExit, match="other settings"):
        run("dedalus", "--train 2 --seed 1")
    run("dedalus", "--train 2")
    run("jaxretro", "--train 2")
    assert len(seeds) == len(set(seeds)) == 4
    trajectory = jaxretro.open_well(tmp_path / "rb", "test")[0]
    assert list(trajectory.names) == script.NAMES
    np.testing.assert_array_equal(trajectory.fields, solve([0, 2, 0], 3))
