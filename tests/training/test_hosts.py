"""Which GPUs each process takes, with a stand-in for NVIDIA's driver, and the launch scripts."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from jax._src import distributed, xla_bridge

from jaxretro._util.errors import InputError
from jaxretro.training import hosts

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize(
    ("visible", "shares"),
    [
        pytest.param(["abcd", "efgh"], [[0, 1, 2, 3]] * 2, id="one per machine"),
        pytest.param(["ab", "ab", "cd", "cd"], [[0], [1], [0], [1]], id="one per GPU"),
        pytest.param(["ab", "cd", "ab", "cd"], [[0], [0], [1], [1]], id="ranks dealt in turn"),
        pytest.param(["a", "b", "c"], [[0]] * 3, id="bound to one"),
        pytest.param(["abcd", "abcd"], [[0, 1], [2, 3]], id="two on four"),
        pytest.param(["ab", "cd"], [[0, 1]] * 2, id="bound to two"),
        pytest.param(["ab", "ab", "cd"], [[0], [1], [0, 1]], id="uneven machines"),
        pytest.param(["ab", "ba"], [[0], [0]], id="seen in another order"),
    ],
)
def test_every_gpu_gets_one_process(visible, shares):
    assert [hosts.share_of_gpus(visible, process) for process in range(len(visible))] == shares


@pytest.mark.parametrize(
    ("visible", "message"), [(["a"] * 2, "cannot share"), (["abcd"] * 3, "cannot share"), (["ab", "bc"], "in common")]
)
def test_gpus_that_do_not_divide_are_refused(visible, message):
    with pytest.raises(InputError, match=message):
        hosts.share_of_gpus(visible, 0)


class FourGpus:
    def cuInit(self, flags):
        return 0

    def cuDeviceGetCount(self, count):
        count[0] = 4
        return 0

    def cuDeviceGet(self, device, index):
        device[0] = index
        return 0

    def cuDeviceGetUuid_v2(self, uuid, device):
        uuid.raw = bytes([0, device.value] * 8)
        return 0


@pytest.fixture
def join(monkeypatch):
    """Joins as process 1 of 2 through JAX's own cluster detection, with no network, and gives the GPUs chosen."""
    settings = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(type(jax.config), "update", lambda _, name, value: settings.update({name: value}))
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(distributed, "global_state", state := distributed.State())
    monkeypatch.setattr(state, "initialize_preemption_sync_manager", lambda: None)
    monkeypatch.setattr(hosts, "global_state", state)
    monkeypatch.setattr(hosts, "find_spec", lambda name: True)
    monkeypatch.setattr(hosts, "ctypes", SimpleNamespace(**vars(hosts.ctypes) | {"CDLL": lambda name: FourGpus()}))

    def run(variables, same_machine, platforms=None):
        monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
        monkeypatch.setattr(os, "environ", variables)
        store = {"jaxretro/gpus/0": " ".join(hosts._visible_gpus()) if same_machine else "a b c d"}
        client = SimpleNamespace(
            connect=lambda: None, key_value_set=store.__setitem__, blocking_key_value_get=lambda key, _: store[key]
        )
        monkeypatch.setattr(distributed._jax, "get_distributed_runtime_client", lambda *_, **__: client)
        hosts.join_processes()
        assert (state.process_id, state.num_processes) == (1, 2)
        return settings["jax_cuda_visible_devices"]

    return run


SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2", "SLURM_PROCID": "1"}
ADDRESS = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1"}
BY_HAND = ADDRESS | {"JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "1"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}


@pytest.mark.parametrize(
    ("variables", "same_machine", "chosen"),
    [
        (SRUN | {"SLURM_LOCALID": "0"}, False, "0,1,2,3"),
        (SRUN | {"SLURM_LOCALID": "1"}, True, "2,3"),
        (SRUN | {"SLURM_LOCALID": "1", "JAX_LOCAL_DEVICE_IDS": "3"}, True, "3"),
        (MPIRUN | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}, False, "0,1,2,3"),
        (MPIRUN | ADDRESS, False, "0,1,2,3"),
        (BY_HAND, True, "2,3"),
    ],
)
def test_joining_chooses_the_gpus(join, variables, same_machine, chosen):
    assert join(variables, same_machine) == chosen


def test_a_cpu_run_leaves_the_gpus_alone(join):
    assert join(BY_HAND, same_machine=True, platforms="cpu") == "all"


@pytest.mark.parametrize(("cpus", "status"), [("32", 0), ("", 143)])
def test_the_slurm_script_passes_the_cpus_on_and_requeues(tmp_path, cpus, status):
    for name, code in {"srun": status, "scontrol": 0}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s|" {name} "$@"\nexit {code}\n')
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": cpus}
    job = subprocess.run(["bash", SCRIPTS / "slurm.sh", "train", "a b"], env=variables, text=True, capture_output=True)
    option, requeue = ("--cpus-per-task=32|", "") if cpus else ("", "scontrol|requeue|7|")
    assert job.stdout == f"srun|--kill-on-bad-exit=0|{option}jaxretro|train|a b|--distributed|{requeue}"
    assert job.returncode == status


def test_the_launcher_lets_its_workers_divide_the_gpus(monkeypatch):
    started = []
    worker = SimpleNamespace(poll=lambda: 0, wait=lambda _: 0)
    monkeypatch.setattr(subprocess, "Popen", lambda _, env: started.append(env) or worker)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["launch.py", "2", "train"])
    monkeypatch.setenv("JAX_LOCAL_DEVICE_IDS", "0")
    assert runpy.run_path(str(SCRIPTS / "launch.py"))["main"]() == 0
    assert [(each["JAX_PROCESS_ID"], "JAX_LOCAL_DEVICE_IDS" in each) for each in started] == [
        ("0", False),
        ("1", False),
    ]
