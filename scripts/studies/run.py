"""Training and scoring the study's cells. Whatever is done already is checked against the settings and kept."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jaxretro._util.errors import InputError, listing
from jaxretro.core.simulator import Simulator
from jaxretro.data.dataset import open_data
from jaxretro.data.simulation import require_room
from jaxretro.evaluation.results import FREE_ENSEMBLES
from jaxretro.evaluation.scoring import evaluate
from jaxretro.training.config import TrainConfig
from jaxretro.training.job import require_buildable
from jaxretro.training.stages import Stages, claim_folder, timed
from studies.cells import BASE, DIFFUSION, FINETUNED, Cell, CellConfig, cell_config
from studies.scores import read_scores, write_scores
from studies.table import write_table


def run_study(
    out: Path,
    cells: Sequence[Cell],
    *,
    split: str | None,
    models: Sequence[str] | None = None,
    assignments: Sequence[str] = (),
) -> Path | None:
    """Gives the table, which is rewritten after each cell. With no `split`, it only trains."""
    configs = {cell: cell_config(cell, assignments) for cell in cells}
    known = list(dict.fromkeys(name for config in configs.values() for name in config.models))
    if unknown := [name for name in models or () if name not in known]:
        raise InputError(f"these cells' models are {listing(known)}, and not {listing(unknown)}")
    for family, config in {cell.family: config for cell, config in configs.items()}.items():
        require_buildable(family, config.model)
    table = None
    for cell, config in configs.items():
        if names := [name for name in config.models if name in (models or known)]:
            trained = _train(out, cell, config, names)
            if split is not None:
                _score(out, cell, config, trained, split)
                table = write_table(out, split, config.scoring)
    return table


def _train(out: Path, cell: Cell, config: CellConfig, names: Sequence[str]) -> dict[str, Simulator]:
    shared, folder = out / cell.system, cell.folder(out)
    if not (shared / "data").exists():
        require_room(shared, config.data)
    claim_folder(shared / "data.yaml", config.data, "data with other settings")
    stages = Stages(cell.system, shared / "data", config.data, validated=False)

    def cached(train: TrainConfig) -> TrainConfig:
        """All runs in one latent space share its cache."""
        return dataclasses.replace(train, cache=shared / "latents")

    autoencoder = None
    if stage := config.autoencoder:
        autoencoder = stages.from_scratch(
            shared / "autoencoder", f"{cell.family}_autoencoder", stage.model, stage.train
        )
    base = stages.from_scratch(folder / BASE, cell.family, config.model, cached(config.base), autoencoder)

    def rival(name: str) -> Simulator:
        if name == FINETUNED:
            return stages.finetuned(folder / name, base, cached(config.retrofit))
        if name == DIFFUSION and (stage := config.diffusion):
            return stages.denoiser(folder / name, base, stage.model, cached(config.changed(stage.changes)))
        return stages.retrofitted(folder / name, base, cached(config.changed(config.recipes[name])))

    return {name: base if name == BASE else rival(name) for name in names}


def _score(out: Path, cell: Cell, config: CellConfig, models: dict[str, Simulator], split: str) -> None:
    folder, dataset, scoring = cell.folder(out), out / cell.system / "data", config.scoring
    models = {name: sim for name, sim in models.items() if not read_scores(folder / name, split, scoring)}
    if not models:
        return
    # A row's draws do not depend on the other rows, so models may be scored at different times.
    with timed(f"Scoring {listing(models)} of {folder}"):
        evaluation = evaluate(
            models,
            open_data(dataset, split),
            climate=open_data(dataset, "train"),
            members=scoring.members,
            start=scoring.start,
            seed=cell.seed,
            perturbation=scoring.perturbation if FINETUNED in models else 0,
            symmetries=None if scoring.symmetries and FINETUNED in models else False,
        )
    for name in models:
        free = [row for row in evaluation.free_baselines if row not in FREE_ENSEMBLES or name == FINETUNED]
        write_scores(folder / name, split, scoring, evaluation, [name, *free])
