import dataclasses
import json
import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import Extrapolator, random_walks
from studies import run
from studies.cells import Cell, cell_config, choose_cells
from studies.table import write_table

import jaxretro
import jaxretro.cli
from jaxretro._util.settings import unparse, write_yaml
from jaxretro.layers.building import as_denoiser, build
from jaxretro.training.config import matched_finetuning
from jaxretro.training.run_folder import read_record

SCRIPT = Path(__file__).parents[2] / "scripts/study.py"


def test_the_cells_go_seed_by_seed_and_their_rivals_get_equal_compute():
    cells = choose_cells()
    assert [cell.seed for cell in cells] == [0] * 6 + [1] * 6 + [2] * 6
    for cell in cells[:6]:
        config = cell_config(cell, ["recipes.wide={members: 8, unroll: 2}"])
        budget = matched_finetuning(config.retrofit).network_calls()
        for changes in config.recipes.values():
            assert 0.99 * budget < config.changed(changes).network_calls() <= budget
        assert config.changed(config.recipes["ours"]) != config.changed(config.recipes["paper"])
    configs = [cell_config(cell) for cell in cells[::6]]
    assert len({stage.seed for config in configs for stage in (config.base, config.retrofit)}) == 6
    assert len({(config.data, config.autoencoder.train) for config in configs}) == 1


def test_lolas_latent_model_and_its_denoiser_take_the_vector_field():
    config = cell_config(Cell(0, "kuramoto_sivashinsky", "lola"))
    frames = np.random.default_rng(0).normal(size=(2, 32, 32, 2))
    data = [jaxretro.Trajectory(frames, names=["slope_x", "slope_y"], boundaries="periodic", scalars={"a": 1})]

    def forecast(key):
        base = build("lola", config.model, data, key, build("lola_autoencoder", config.autoencoder.model, data, key))
        return jaxretro.rollout(as_denoiser(base, config.diffusion.model, key), data[0], 2, members=3)

    assert jax.eval_shape(forecast, jax.random.key(0)).shape == (3, *frames.shape)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--families", "lolla"], "lola, poseidon, walrus"),
        (["--models", "best"], "paper, ours"),
        (["recipes.ours.spectrl=1"], "did you mean spectral"),
        (["recipes.ours.steps=9"], "retrofit.steps"),
        (["recipes.base.ema=0.9"], "another row"),
        (["recipes.x={members: 1}"], "at least 2"),
    ],
)
def test_the_script_refuses_bad_settings_before_any_work(tmp_path, monkeypatch, arguments, message):
    log = jaxretro.cli.logging.getLogger("jaxretro")
    for attribute in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, attribute, getattr(log, attribute))
    monkeypatch.setattr(sys, "argv", ["study.py", "--out", str(tmp_path), *arguments])
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    assert not list(tmp_path.iterdir())


def test_a_cell_runs_in_parts_and_repeats_nothing(tmp_path, monkeypatch, one_device):
    """With a model and data that compile in a moment."""
    cell = Cell(0, "kolmogorov", "poseidon")
    assignments = [
        "base.steps=2",
        "retrofit.steps=2",
        "base.augment=none",
        "retrofit.augment=none",
        "scoring.members=2",
    ]
    write_yaml(tmp_path / "kolmogorov/data.yaml", unparse(cell_config(cell).data))
    walks = np.stack([walk.fields for walk in random_walks(frames=5)])
    splits = {"train": walks, "valid": walks[:1]}
    jaxretro.write_well(tmp_path / "kolmogorov/data", splits, names=["u"], boundaries=["periodic"])
    rng = np.random.default_rng(0)
    sim = jax.tree.map(lambda like: 0.1 * rng.standard_normal(like.shape, np.float32), jax.eval_shape(Extrapolator))
    monkeypatch.setattr("jaxretro.training.stages.new_model", lambda *_: sim)

    def study(*models, changes=()):
        return run.run_study(tmp_path, [cell], split="valid", models=models, assignments=[*assignments, *changes])

    first = study("finetuned").read_text()
    assert "| `perturbed` | 1 |" in first
    assert "| `paper` |" not in first
    both = study("finetuned", "paper").read_text()
    assert "| `paper` | 1 |" in both
    assert set(first.splitlines()[-4:]) < set(both.splitlines())
    records = [read_record(cell.folder(tmp_path) / name) for name in ("finetuned", "paper")]
    assert [(record["batch"], record["members"]) for record in records] == [(16, 1), (4, 4)]

    monkeypatch.setattr(run, "evaluate", None)
    assert study("finetuned", "paper").read_text() == both
    with pytest.raises(jaxretro.InputError, match="holds another run"):
        study("paper", changes=["recipes.paper.noise_rate=1"])
    with pytest.raises(jaxretro.InputError, match="data with other settings"):
        study("paper", changes=["data.grid=8"])


def write_run(out, seed, row, scoring, crps=1, ssr=1, error=1, **others):
    scores = {"crps": [crps] * 8, "vrmse": [1] * 8, "ssr": [ssr] * 8, "spectral_error": [error] * 8} | others
    (folder := Cell(seed, "kolmogorov", "lola").folder(out) / row).mkdir(parents=True)
    (folder / "scores_test.json").write_text(json.dumps({"scoring": unparse(scoring), "rows": {row: scores}}))
    return folder


def test_the_table_flags_unequal_compute_but_not_the_rounding_of_steps(tmp_path):
    config = cell_config(Cell(0, "kolmogorov", "lola"))

    def table(seed, **rows):
        for row, settings in rows.items():
            write_yaml(write_run(tmp_path, seed, row, config.scoring) / "config.yaml", unparse(settings))
        return write_table(tmp_path, "test", config.scoring).read_text()

    ours, longer = config.changed(config.recipes["ours"]), dataclasses.replace(config.retrofit, steps=1000)
    assert ours.network_calls() < config.retrofit.network_calls()
    rows = {"base": config.base, "finetuned": matched_finetuning(config.retrofit), "paper": config.retrofit}
    assert "unequal" not in table(0, **rows, ours=ours)
    text = table(0, longer=longer)
    assert re.findall(r"`(\w+)` \(\*\*unequal", text) == ["longer"]
    assert "`finetuned` 9,600; `longer` 16,000" in text
    text = table(1, paper=longer)
    assert "`paper` 9,600 or 16,000" in text
    assert re.findall(r"`(\w+)` \(\*\*unequal", text) == ["paper", "longer"]


def test_the_table_pairs_seeds(tmp_path):
    scoring = cell_config(Cell(0, "kolmogorov", "lola")).scoring
    # CRPS, spread-skill ratio and spectral error. Only the first seed has `ours`.
    seeds = [
        {"finetuned": (2, np.nan, 1), "paper": (1, 0.8, 0.4), "ours": (0.97, 1, 0.1), "climatology": (1.1, 1, 1)},
        {"finetuned": (2, np.nan, 1), "paper": (1.4, 0.8, 0.4), "climatology": (1.1, 1, 1)},
    ]
    for seed, rows in enumerate(seeds):
        for row, (crps, ssr, error) in rows.items():
            write_run(tmp_path, seed, row, scoring, crps, ssr, error)
    lines = [line.split(" | ") for line in write_table(tmp_path, "test", scoring).read_text().splitlines()]
    rows = {line[0].strip("| `"): [cell.split(" [")[0] for cell in line[1:]] for line in lines}
    assert rows["ours"] == ["1", "0.970", "1.00", "1.00", "0.100", "51.5", "51.5", "0.0"]
    assert rows["climatology"] == ["2", "1.10", "1.00", "1.00", "1.00", "45.0", "45.0, 45.0", "0.0"]
    assert rows["paper"] == ["2", "1.20", "1.00", "0.800", "0.400", "40.0", "50.0, 30.0", "0.0"]
    assert "## lola" not in write_table(tmp_path, "valid", scoring).read_text()


def test_the_table_counts_blow_ups_that_a_gain_hides(tmp_path):
    scoring = cell_config(Cell(0, "kolmogorov", "lola")).scoring
    write_run(tmp_path, 0, "finetuned", scoring, crps=2)
    write_run(tmp_path, 0, "paper", scoring, blown_up=[True] * 3 + [False] * 5)
    text = write_table(tmp_path, "test", scoring).read_text()
    assert "| 50.0 [50.0, 50.0] |" in text
    assert "over all seeds: `paper` 3." in text
