"""The shipped configs at full size, on shapes alone."""

import math

import pytest
from full_size import EULER, MIXTURE, RB, SHEAR, TRL, VI, configured, prepared
from helpers import DATA

from jaxretro import InputError
from jaxretro._util.composition import config_names
from jaxretro.core.weights import count_parameters
from jaxretro.training.job import job_config
from jaxretro.training.plan import make_plan

SINGLE = RB, EULER, SHEAR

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


def test_every_shipped_config_is_listed_here():
    assert set(config_names()) == {"adapt", "finetune", *(f"paper/{name}" for name in PAPER)}


@pytest.mark.parametrize("name", PAPER)
def test_settings_are_the_papers(name):
    datasets, samples, rates = PAPER[name]
    for dataset, expected in zip(datasets, rates, strict=True):
        config = configured(name, dataset)
        assert config.steps * config.batch == pytest.approx(samples, rel=2e-3)
        assert (config.backbone_rate, config.noise_rate)[: len(expected)] == expected


# The others have the model and the loss of one of these.
@pytest.mark.parametrize("name", [name for name in PAPER if not name.endswith(("finetune", "from_scratch"))])
def test_a_step_traces_at_full_size(name):
    config, data, sim = prepared(name, PAPER[name][0][0])
    plan = make_plan(sim, data, config, None)
    state, metrics = plan.trainer(plan.sim).trace(plan.batch_shapes()[-1]).out_info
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
    (tmp_path / "lab.yaml").write_text(
        "extends: paper/lola/retrofit\nnoise: {blocks: half}\ncheckpoint: c\naccumulation: 2"
    )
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
