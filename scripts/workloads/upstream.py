"""The workloads in the paper's PyTorch code, which must be importable as `lola`.

Variants: `shipped` is eager float32 with TF32 products, as its scripts run; `compiled` adds `torch.compile` and
bfloat16 autocast. Rollouts encode only the given frame and decode only predicted ones, which is less than its own
evaluation does.
"""

import itertools

import numpy as np
import torch
from lola.autoencoder import get_autoencoder
from lola.crps import CRPS, get_ensemble_predictions
from lola.emulation import decode_traj, emulate_rollout, encode_traj
from lola.surrogate import get_surrogate

import workloads as w
from workloads import Job, Run

torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")


def wait(result: object) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def to_numpy(result: torch.Tensor) -> np.ndarray:
    return result.detach().float().cpu().numpy()


def peak_gpu_bytes() -> int:
    return torch.cuda.max_memory_allocated()


def step(job: Job) -> Run:
    model = _surrogate(job).train()
    optimizer = torch.optim.AdamW(
        model.parameters(), 1e-5, (0.9, 0.99), weight_decay=0, fused=job.variant == "compiled" or None
    )
    latents, given, label, noise = (_tensor(job, array) for array in w.training_batch(job.sizes))
    latents = latents.movedim(-1, 1).contiguous()
    mask = given[:, None, :, None, None].expand_as(latents)

    def with_our_noise(*arguments: torch.Tensor, **options: torch.Tensor) -> torch.Tensor:
        return model(*arguments, **options | {"noise": noise.flatten(0, 1)})

    def run() -> torch.Tensor:
        with _autocast(job):
            forecast = get_ensemble_predictions(with_our_noise, latents, mask, label, w.NOISE, 4, latents.device)
        loss = CRPS()(forecast.float(), latents, mask).mean()
        loss.backward()
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()
        return loss

    return run


def rollout(job: Job) -> Run:
    model, autoencoder, sizes = _surrogate(job), _autoencoder(job), job.sizes
    frame = _tensor(job, w.normal("frame", 1, *sizes.grid, len(w.FIELDS))).movedim(-1, 0).contiguous()

    @torch.no_grad()
    def run() -> torch.Tensor:
        with _autocast(job):
            latents = _emulate(job, model, encode_traj(autoencoder, frame), sizes.rollout_members, sizes.rollout_frames)
            return decode_traj(autoencoder, latents, batched=True, chunk_size=64, noisy=False).movedim(1, -1)

    return run


def window(job: Job) -> Run:
    model = _surrogate(job)
    latent = _tensor(job, w.normal("latent", 1, *job.sizes.latent_grid, w.LATENT)).movedim(-1, 0)
    return _autocast(job)(lambda: _emulate(job, model, latent, members=4, frames=4).movedim(1, -1))


def decoder(job: Job) -> Run:
    autoencoder = _autoencoder(job)
    latent = _tensor(job, w.normal("latent", 1, *job.sizes.latent_grid, w.LATENT)).movedim(-1, 1).contiguous()
    return torch.no_grad()(_autocast(job)(lambda: autoencoder.decode(latent, noisy=False).movedim(1, -1)))


def crps(job: Job) -> Run:
    grid = (job.sizes.crps_side,) * 2
    forecast = _tensor(job, w.normal("forecast", 1, w.CRPS_MEMBERS, 1, 1, *grid)).requires_grad_()
    truth, loss = _tensor(job, w.normal("truth", 1, 1, 1, *grid)), _compiled(job, CRPS())

    def run() -> torch.Tensor:
        value = loss(forecast, truth).mean()
        torch.autograd.grad(value, forecast)
        return value

    return run


def loader(job: Job) -> Run:
    from the_well.data import WellDataset

    data = WellDataset(path=str(job.scratch / "data"), n_steps_input=w.LOADER_FRAMES - 1, n_steps_output=1)
    sampler = torch.utils.data.RandomSampler(data, num_samples=10**6)
    stream = iter(
        torch.utils.data.DataLoader(
            data, w.LOADER_BATCH, sampler=sampler, num_workers=2, multiprocessing_context="fork"
        )
    )

    def run() -> None:
        for _ in itertools.islice(stream, job.sizes.loader_batches):
            pass

    return run


def _emulate(job: Job, model: torch.nn.Module, latent: torch.Tensor, members: int, frames: int) -> torch.Tensor:
    label = _tensor(job, w.LABEL).expand(members, -1)
    noises = iter(_tensor(job, w.normal("noise", frames // 4, members, w.NOISE)))

    def emulate(mask: torch.Tensor, given: torch.Tensor, **_: int) -> torch.Tensor:
        return model(given.expand_as(mask), mask=mask, label=label, noise=next(noises))

    return emulate_rollout(emulate, latent.expand(-1, w.WINDOW, -1, -1), w.WINDOW, frames + 1, batch=members)[:, :, 1:]


def _surrogate(job: Job) -> torch.nn.Module:
    sizes = job.sizes
    with torch.device("meta"):
        model = get_surrogate(
            **{"arch": "vit_with_noise", "channels": w.LATENT, "spatial": 3, "attention_heads": 8, "dropout": 0.05},
            **{"hid_channels": sizes.width, "hid_blocks": sizes.blocks, "emb_features": sizes.embedding},
            **{"label_features": len(w.LABEL), "noise_emb_features": w.NOISE},
        )
    return _compiled(job, _filled(job, model))


def _autoencoder(job: Job) -> torch.nn.Module:
    levels = {"hid_channels": job.sizes.levels, "hid_blocks": [job.sizes.level_blocks] * len(job.sizes.levels)}
    with torch.device("meta"):
        model = get_autoencoder(len(w.FIELDS), w.LATENT, dropout=0.05, identity_init=False, **levels)
    model = _filled(job, model)
    model.decoder = _compiled(job, model.decoder)
    return model


def _filled(job: Job, model: torch.nn.Module) -> torch.nn.Module:
    state = {key: _tensor(job, w.weight(key, tuple(tensor.shape))) for key, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    return model.eval()


def _compiled(job: Job, model: torch.nn.Module) -> torch.nn.Module:
    return torch.compile(model) if job.variant == "compiled" else model


def _autocast(job: Job) -> torch.autocast:
    return torch.autocast("cuda" if job.gpu else "cpu", torch.bfloat16, enabled=job.variant == "compiled")


def _tensor(job: Job, array: np.ndarray) -> torch.Tensor:
    return torch.as_tensor(array, device="cuda" if job.gpu else "cpu")
