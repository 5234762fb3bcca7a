import gc
import os
import shutil
import tempfile

import jax
import pytest

if not shutil.which("nvidia-smi"):  # CUDA's plugin, if it is there, then serves dry runs
    jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
# Swapped batch, member and time axes would otherwise broadcast without complaint.
jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # leaves a GPU's memory for the commands that tests start
if not os.environ.get("TEST_AS_USER"):
    # Most of the tests' time would go into LLVM's optimiser.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # and a third of the rest into MLIR's, which later releases cannot do without
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
    # On a GPU, TF32's error is above the tests' tolerances.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    jax.config.update("jax_default_matmul_precision", "highest")
# Tests share a compilation cache with the commands that they start, and leave the user's alone.
_cache = tempfile.TemporaryDirectory()
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = _cache.name
jax.config.update("jax_compilation_cache_dir", _cache.name)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
gc.set_threshold(100_000)  # tracing makes many objects, and each collection walks all that JAX has cached


@pytest.fixture(scope="session")
def cases():
    from helpers import LolaCase

    return {name: LolaCase(name) for name in ("rb_deterministic", "rb_crps", "euler_deterministic")}


@pytest.fixture(scope="session")
def deterministic(cases):
    return cases["rb_deterministic"]


@pytest.fixture(scope="session")
def probabilistic(cases):
    return cases["rb_crps"]


@pytest.fixture(scope="session")
def walrus():
    from helpers import WalrusCase

    return {name: WalrusCase(name) for name in ("periodic_2d", "wall_2d_dcp", "crps_2d", "mixed_3d")}


@pytest.fixture
def one_device(monkeypatch):
    """For a test that is not about devices: programs over several take longer to compile."""
    first = jax.devices()[:1]
    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, lambda *_, **__: first)
