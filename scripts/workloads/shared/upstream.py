"""The shared workloads in PyTorch."""

import functools
import itertools

import torch

from workloads import Job, Work, family_module, in_torch
from workloads import shared as w
from workloads.shared import layouts


def product(job: Job) -> Work:
    left, right = in_torch.tensor(job, w.factors(job)).to(
        torch.bfloat16 if job.variant == "compiled" else torch.float32
    )
    return Work(lambda: left @ right)


def rollout(job: Job) -> Work:
    forecast, history = family_module(job.family, "upstream").forecaster(job), in_torch.tensor(job, w.history(job))
    return Work(torch.no_grad()(lambda: forecast(history)))


def evaluation(job: Job) -> Work:
    """The CRPS, VRMSE and spread-skill ratio alone. Ours is timed with its other scores and baselines too."""
    family, given = family_module(job.family, "upstream"), job.sizes.history
    forecast = family.forecaster(job)
    crps = getattr(family, "field_crps", lambda members, truth: in_torch.fair_crps(members[None], truth[None]))

    def scores(members: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        skill = (members.mean(0) - truth).square().mean().sqrt()
        return torch.stack([crps(members, truth), skill / truth.std(), members.var(0).mean().sqrt() / skill])

    @torch.no_grad()
    def run() -> torch.Tensor:
        frames = in_torch.read_trajectory(job, job.scratch / "dataset" / "test" / w.FILE)
        ensembles = forecast(frames[:given]).float().permute(1, 4, 0, 2, 3).flatten(0, 1).contiguous()
        truths = frames[given:].movedim(-1, 1).flatten(0, 1).contiguous()
        return torch.stack(list(map(scores, ensembles, truths))).cpu()[:, 0].mean()

    return Work(run)


def save(job: Job) -> Work:
    state = _read_original(job)
    return Work(lambda: torch.save(state, job.scratch / "saved.pt"))


def load(job: Job) -> Work:
    def run() -> None:
        _read_original(job)

    return Work(run)


def loader(job: Job) -> Work:
    from the_well.data import WellDataset

    path = job.scratch / "long_trajectories"
    return _loader(job, WellDataset(path=str(path), n_steps_input=w.LOADER_FRAMES - 1, n_steps_output=1))


def layout_loader(job: Job) -> Work:
    folder, starts = job.scratch / job.workload.files[0], layouts.FRAMES - w.LOADER_FRAMES + 1
    reader = functools.cache(lambda: layouts.usual_reader(folder.name.partition("_")[2], folder))  # in each worker

    class Windows(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return layouts.TRAJECTORIES * starts

        def __getitem__(self, index: int) -> torch.Tensor:
            trajectory, start = divmod(index, starts)
            arrays = reader()(trajectory, slice(start, start + w.LOADER_FRAMES))
            tensors = [torch.from_numpy(array).float() for array in arrays]
            return torch.cat(tensors, dim=1) if len(tensors) > 1 else tensors[0]

    return _loader(job, Windows())


def _loader(job: Job, data: torch.utils.data.Dataset) -> Work:
    sampler = torch.utils.data.RandomSampler(data, num_samples=10**6)
    stream = iter(
        torch.utils.data.DataLoader(
            data, w.LOADER_BATCH, sampler=sampler, num_workers=2, multiprocessing_context="fork"
        )
    )

    def run() -> None:
        for _ in itertools.islice(stream, job.sizes.loader_batches):
            pass

    return Work(run)


def _read_original(job: Job) -> list[dict[str, torch.Tensor]]:
    paths = (path for path in (job.scratch / "original").rglob("*") if path.suffix in (".pt", ".pth", ".bin"))
    return [torch.load(path, in_torch.device(job), weights_only=True) for path in paths]
