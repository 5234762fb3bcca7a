"""What earlier releases wrote opens, computes the same, and resumes."""

import json
import shutil
import tarfile

import jax
import numpy as np
import pytest
from helpers import DATA, Extrapolator, random_walks, relative_error, seeded

from jaxretro import InputError, load, open_well, retrofit, rollout, train
from jaxretro.cli.commands import app
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.training.run_folder import read_metrics


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize(
    ("commit", "name"),
    [("4b301ce", "lola"), ("4b301ce", "own")]
    + [("445e804", name) for name in ("lola", "own", "pixels", "poseidon", "walrus")],
)
def test_a_half_finished_run_forecasts_and_resumes(commit, name, deterministic, tmp_path, monkeypatch):
    with tarfile.open(DATA / "written_by" / f"{commit}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copy(deterministic.file, tmp_path)
    monkeypatch.chdir(tmp_path)
    expected, like = np.load(f"{name}.npz"), Extrapolator() if name == "own" else None
    data = random_walks() if like else deterministic.data if name in ("lola", "pixels") else open_well("small", "train")

    forecast = rollout(load(name, like=like), data[0][:2], 1, members=len(expected["forecast"]))
    assert relative_error(forecast, expected["forecast"]) < 1e-5

    before = (tmp_path / name / "checkpoints/2/model.json").stat().st_mtime_ns
    if like:
        config = {"steps": 4, "batch": 2, "save_every": 2, "validate_every": 2, "backbone_rate": 1e-2, "warmup": 0}
        start = with_arrays(like, {key: seeded(key, *x.shape) / 3 for key, x in named_arrays(like).items()})
        with pytest.raises(InputError, match="given other data"):
            train(retrofit(start, key=jax.random.key(0)), random_walks(seed=2), config, out=name)
        train(retrofit(start, key=jax.random.key(0)), data, config, validation=random_walks(seed=1), out=name)
    else:
        command = json.loads((tmp_path / "commands.json").read_text())[name]
        app([*command.split(), "--out", name], standalone_mode=False)
    assert (tmp_path / name / "checkpoints/2/model.json").stat().st_mtime_ns == before
    losses = [line["loss"] for line in read_metrics(tmp_path / name, 4)]
    np.testing.assert_allclose(losses, expected["losses"], rtol=1e-4)
