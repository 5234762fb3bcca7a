"""The shipped configs at full size, on shapes alone."""

import functools
import math

import jax
import numpy as np
import pytest
from helpers import DATA

from jaxretro import InputError, Trajectory, open_well
from jaxretro.backbones import blank
from jaxretro.backbones.poseidon import Poseidon, PoseidonConfig
from jaxretro.backbones.poseidon.simulator import raw_binding
from jaxretro.settings import shipped
from jaxretro.training.composition import config_names
from jaxretro.training.job import job_config, starting_model
from jaxretro.training.plan import make_plan
from jaxretro.weights import count_parameters

RB, EULER, SHEAR = SINGLE = "rayleigh_benard", "euler_multi_quadrants", "shear_flow"
TRL, VI, MIXTURE = "turbulent_radiative_layer_2D", "viscoelastic_instability", "halfwalrus_mixture"
GRIDS = {RB: (512, 128), SHEAR: (256, 512), TRL: (128, 384), "helmholtz_staircase": (1024, 256)}
GRIDS |= {"acoustic_scattering_maze": (256, 256), "gray_scott_reaction_diffusion": (128, 128)}

#: Tables 4 to 6: the datasets, the samples, and for each dataset the two rates. The first dataset is the one traced.
PAPER = {
    "walrus/base": (SINGLE, 3.2e6, [(1e-3,)] * 3),
    "walrus/finetune": (SINGLE[::-1], 8e5, [(5e-5,)] * 3),
    "walrus/retrofit": ((EULER, SHEAR, RB), 2e5, [(5e-5, 1e-4), (1e-4, 5e-4), (5e-5, 1e-4)]),
    "halfwalrus/base": ((MIXTURE,), 5.12e6, [(1e-4,)]),
    "halfwalrus/finetune": ((VI, TRL, RB), 2e5, [(5e-4,), (1e-5,), (1e-5,)]),
    "halfwalrus/retrofit": ((TRL, VI, RB), 1e5, [(1e-4, 1e-3), (1e-4, 5e-4), (1e-5, 1e-4)]),
    "poseidon/base": ((EULER, SHEAR, RB), 6.4e6, [(1e-4, 1e-4)] * 3),
    "poseidon/finetune": (SINGLE[::-1], 3.2e6, [(5e-5,)] * 3),
    "poseidon/retrofit": (SINGLE, 8e5, [(5e-5, 1e-4), (5e-5, 5e-4), (5e-6, 5e-5)]),
    "lola/autoencoder": ((EULER, SHEAR, RB), 2**24, [(1e-4,)] * 3),
    "lola/base": (SINGLE[::-1], 67.1e6, [(1e-4,)] * 3),
    "lola/finetune": ((EULER, SHEAR, RB), 6.55e6, [(3e-5,)] * 3),
    "lola/retrofit": (SINGLE, 1.64e6, [(1e-4, 3e-4), (3e-5, 1e-4), (1e-4, 3e-3)]),
    "lola/crps_from_scratch": (SINGLE, 1.64e6, [(1e-4, 3e-4), (3e-5, 1e-4), (1e-4, 3e-3)]),
    "lola/diffusion": (SINGLE, 6.55e6, [(5e-4, 5e-4)] * 3),
    "lola/diffusion_from_scratch": (SINGLE[::-1], 6.55e6, [(5e-4, 5e-4)] * 3),
}
#: Tables 2 and 3, as upstream's code counts them: the backbone and what is new.
PARAMETERS = {
    "walrus/retrofit": (None, 57_454_816),
    "halfwalrus/retrofit": (None, 215_432_416),
    "lola/retrofit": (222_609_424, 17_970_176),
    "lola/diffusion": (222_609_424, 131_584),
    "lola/autoencoder": (236_740_949, 0),
}


def configured(name, dataset):
    source = {"base": "family", "autoencoder": "family"}.get(name.split("/")[1], "checkpoint")
    source = "checkpoint" if name == "poseidon/base" else "autoencoder" if name == "lola/base" else source
    source = "autoencoder" if name.endswith("scratch") else source
    return job_config(f"paper/{name}", [f"dataset={dataset}", "data=d", *[f"{source}=c"] * (source != "family")])


def full_size(part):
    """The fields of the miniature on the real grid, in no memory."""
    if part.startswith("gray"):
        described = {"names": ["A", "B"], "boundaries": "periodic", "dataset": part}
        return Trajectory(np.broadcast_to(np.float32(1), (40, *GRIDS[part], 2)), **described)
    small = open_well(DATA / "well" / part.replace("discontinuous", "maze"), "train")[0]
    grid, constants = GRIDS.get(small.dataset.name, (512, 512)), small.constant_names
    return Trajectory(
        np.broadcast_to(np.float32(1), (40, *grid, len(small.names))),
        constant_fields=np.ones((*grid, len(constants))) if constants else None,
        constant_names=constants or None,
        **{key: getattr(small, key) for key in ("names", "boundaries", "scalars", "dataset")},
    )


@functools.cache
def prepared(name, dataset):
    """The config, the data, and the shapes of the model after all earlier stages."""
    config, family = configured(name, dataset), name.split("/")[0]
    data = [full_size(part) for part in shipped(f"datasets/{dataset}")["parts"]]
    if name == "poseidon/base":
        earlier = blank(Poseidon, PoseidonConfig(), raw_binding(PoseidonConfig()), None)
    elif config.checkpoint:
        earlier = prepared(f"{family}/base", MIXTURE if family == "halfwalrus" else dataset)[2]
    else:
        earlier = config.autoencoder and prepared("lola/autoencoder", dataset)[2]
    return (
        config,
        data,
        jax.eval_shape(lambda x: starting_model(config, data, x).adapt(data, jax.random.key(0)), earlier),
    )


def test_every_shipped_config_is_listed_here():
    assert set(config_names()) == {"adapt", "finetune", *(f"paper/{name}" for name in PAPER)}


@pytest.mark.parametrize("name", PAPER)
def test_settings_are_the_papers(name):
    datasets, samples, rates = PAPER[name]
    for dataset, expected in zip(datasets, rates, strict=True):
        config = configured(name, dataset)
        assert config.steps * config.batch == pytest.approx(samples, rel=2e-3)
        assert (config.backbone_rate, config.noise_rate)[: len(expected)] == expected


@pytest.mark.parametrize("name", PAPER)
def test_a_step_traces_at_full_size(name):
    config, data, sim = prepared(name, PAPER[name][0][0])
    plan = make_plan(sim, data, config, None)
    state, metrics = plan.trainer(plan.sim).trace(list(plan.batch_shapes())[-1]).out_info
    assert metrics.loss.shape == ()
    counts = count_parameters(sim)
    assert 1.8e8 < sum(math.prod(x.shape) for x in state.parameters.values()) <= counts["backbone"] + counts["new"]
    for group, expected in zip(("backbone", "new"), PARAMETERS.get(name, ()), strict=False):
        assert expected in (None, counts[group])


def test_a_dataset_is_found_by_name_or_the_download_is_named(tmp_path):
    with pytest.raises(InputError, match=r"the-well-download --base-path .* --dataset shear_flow"):
        job_config("paper/walrus/base", ["dataset=shear_flow", f"well={tmp_path}"])
    (tmp_path / "datasets/shear_flow").mkdir(parents=True)
    assert job_config("paper/walrus/base", ["dataset=shear_flow", f"well={tmp_path}"]).data == (
        tmp_path / "datasets/shear_flow",
    )
    with pytest.raises(InputError, match="needs checkpoint=, data= or dataset="):
        job_config("paper/lola/retrofit", [])


def test_a_users_file_extends_others_and_rows_follow_the_files(tmp_path):
    (tmp_path / "lab.yaml").write_text("extends: paper/lola/retrofit\nnoise: {blocks: half}\ncheckpoint: c")
    (tmp_path / "mine.yaml").write_text(f"extends: lab.yaml\ndata: {DATA / 'well/shear_flow'}")
    config = job_config(str(tmp_path / "mine.yaml"), ["noise.features=16", "batch=3", "augment.flips=[y]"])
    assert (config.noise_rate, config.noise.features, config.noise.blocks) == (3e-3, 16, "half")
    assert (config.accumulation, config.augment.flips) == (1, ("y",))
    (tmp_path / "lab.yaml").write_text("extends: mine.yaml")
    with pytest.raises(InputError, match="extends itself"):
        job_config(str(tmp_path / "mine.yaml"), [])


@pytest.mark.parametrize(("row", "batch"), [("shear_*", 8), ("shearflow", 32)])
def test_rows_that_all_miss_the_dataset_are_reported(tmp_path, caplog, row, batch):
    lines = ["family: walrus", f"data: {DATA / 'well/shear_flow'}", f"datasets: {{{row}: {{batch: 8}}}}"]
    (tmp_path / "mine.yaml").write_text("\n".join(lines))
    assert job_config(str(tmp_path / "mine.yaml"), []).batch == batch
    assert ("none for this one, shear_flow" in caplog.text) == (batch == 32)
