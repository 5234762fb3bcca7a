"""Plans and compiles every shipped config at full size for a GPU, with no GPU, and prints the manual's table.

python scripts/plan_configs.py plans.jsonl --device h100 --only 'lola/*'

It needs the `dry-run` extra. Rows that the results file holds already are not compiled again.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import jax
from full_size import EULER, MIXTURE, RB, SHEAR, TRL, VI, prepared, released_walrus, trajectories

from jaxretro import Simulator, TrainConfig, Trajectory
from jaxretro._util.memory import Fit, spelled
from jaxretro._util.offline import compiling_for
from jaxretro._util.settings import parse, shipped, shipped_names, unparse
from jaxretro.cli import reporting
from jaxretro.core.weights import named_arrays
from jaxretro.evaluation.setting_up import set_up
from jaxretro.forecast.netcdf import estimate_forecast
from jaxretro.layers.building import build, configure
from jaxretro.training.config import matched_finetuning
from jaxretro.training.job import ModelConfig, with_noise
from jaxretro.training.plan import make_plan
from jaxretro.training.recipe import retrofit_config
from jaxretro.training.sizing import fit_plan

Job = tuple[TrainConfig, list[Trajectory], Simulator]
Row = dict[str, Any]

SINGLE = RB, SHEAR, EULER
FAMILIES = "walrus", "lola", "poseidon"


def base_model(family: str, dataset: str) -> Simulator:
    return released_walrus(dataset) if family == "walrus" else prepared(f"{family}/base", dataset)[2]


def retrofit(family: str, dataset: str, *assignments: str, recipe: str = "paper") -> Job:
    """What `jaxretro retrofit` would train. Walrus is the released one."""
    data, base = trajectories(dataset), base_model(family, dataset)
    config = retrofit_config(base, data[0].dataset.name, assignments, recipe)
    return config, data, jax.eval_shape(lambda sim: with_noise(configure(sim, **config.model), config), base)


def finetune(dataset: str) -> Job:
    config, data, _ = retrofit("walrus", dataset)
    return matched_finetuning(config), data, released_walrus(dataset)


def demo(family: str) -> Job:
    values = shipped(f"demo/{family}")
    config = parse(ModelConfig, values["retrofit"] | {"noise": {}}, "demo")
    data = [Trajectory(jax.numpy.ones((24, 32, 32, 1)), names=["vorticity"], boundaries="periodic")]
    return (
        config,
        data,
        jax.eval_shape(lambda: with_noise(build(family, values["model"], data, jax.random.key(0)), config)),
    )


def training(job: Callable[[], Job], known: dict[Any, Row]) -> Row:
    config, data, sim = job()
    plan = make_plan(sim, data, config, None)
    # Configs that differ only in rates, schedules and scales have one plan.
    shapes = plan.batch_shapes(), named_arrays(plan.sim)
    sizes = [getattr(plan.config, key) for key in ("batch", "members", "objective", "unroll", "ema", "precision")]
    key = repr((jax.tree.map(lambda x: x.shape, shapes), unparse(plan.sim.config), sizes))
    if key not in known:
        fit = fit_plan(plan, plan.sim.with_precision(plan.expected_precision))[2]
        known[key] = {"size": f"{config.batch} x {plan.config.members}"} | described(fit)
    return known[key]


def forecasting(family: str, dataset: str, scored: bool = False) -> Row:
    """As in the README: a run that was trained in mixed precision, scored beside its float32 base."""
    _, data, sim = retrofit(family, dataset)
    run = sim.with_precision("mixed")
    if scored:
        return {"size": "16"} | described(set_up({"base": base_model(family, dataset), "run": run}, data, data).fit)
    return {"size": "16"} | described(estimate_forecast(run, data[0], start=None, steps=None, members=None))


def described(fit: Fit) -> Row:
    usual = {"accumulation": 1, "remat": "products", "fsdp": False}
    plan = spelled({key: value for key, value in fit.settings.items() if usual.get(key) != value})
    return {"plan": plan, "gb": round(fit.need.total / 1e9, 1), "tflop": float(f"{fit.flops / 1e12:.3g}")}


def rows() -> Iterator[tuple[str, str, Callable[[], Row]]]:
    """Each with its name and its dataset."""
    trained = partial(partial, training, known={})
    for dataset in (*SINGLE, TRL, VI, "open_3d"):
        yield "retrofit, released Walrus", dataset, trained(partial(retrofit, "walrus", dataset))
    yield "retrofit, released Walrus, float32", RB, trained(partial(retrofit, "walrus", RB, "precision=float32"))
    yield "finetune, released Walrus", RB, trained(partial(finetune, RB))
    yield "evaluate, released Walrus", RB, partial(forecasting, "walrus", RB, scored=True)
    for family, model in zip(FAMILIES, ("released Walrus", "Lola", "Poseidon-L"), strict=True):
        yield f"rollout, {model}", RB, partial(forecasting, family, RB)
        yield f"calibrated, {model}", RB, trained(partial(retrofit, family, RB, recipe="calibrated"))
    for dataset in SINGLE:
        yield "retrofit, Poseidon-L", dataset, trained(partial(retrofit, "poseidon", dataset))
    for name in shipped_names("paper"):
        for dataset in [MIXTURE] if name == "halfwalrus/base" else (RB, TRL, VI) if "halfwalrus" in name else SINGLE:
            yield name, dataset, trained(partial(prepared, name, dataset))
    for family in FAMILIES:
        yield f"demo/{family}", "kolmogorov", trained(partial(demo, family))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a file of JSON lines, to which each row is added")
    parser.add_argument("--device", default="h100")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns for 'NAME on DATASET'")
    arguments = parser.parse_args()
    arguments.results.touch()
    failed, table = False, []
    with reporting(), compiling_for(arguments.device, arguments.devices):
        for name, dataset, work in rows():
            if not any(fnmatch(f"{name} on {dataset}", pattern) for pattern in arguments.only):
                continue
            title = {"name": name, "dataset": dataset, "device": arguments.device, "devices": arguments.devices}
            done = map(json.loads, arguments.results.read_text().splitlines())
            if (row := next((row for row in done if title.items() <= row.items()), None)) is None:
                start = time.monotonic()
                try:
                    row = title | work()
                except Exception as error:  # one row's failure should not hide the others'
                    print(f"{name} on {dataset} FAILED: {error!r}", file=sys.stderr)
                    failed = True
                    continue
                with arguments.results.open("a") as file:
                    print(json.dumps(row), file=file)
                print(f"{row} in {time.monotonic() - start:.0f} s", file=sys.stderr)
                jax.clear_caches()
            table.append(row)
    print("| Config | Dataset | Batch x members | Plan | GB | TFLOP |\n|---|---|---|---|---|---|")
    for row in table:
        print("| {name} | {dataset} | {size} | {plan} | {gb} | {tflop:g} |".format(**row))
    return failed


if __name__ == "__main__":
    sys.exit(main())
