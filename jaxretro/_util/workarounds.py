"""Faults of the JAX releases that we support. Importing this module mends them for the whole process."""

from typing import Any

import jaxlib

_WITHOUT_REDUCTIONS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"


def _keep_sums_from_ynnpack() -> None:
    """jaxlib 0.10, the last for Python 3.11, gives wrong sums of large broadcast products on a CPU.

    No public setting will do: `XLA_FLAGS` may have been read already, and a caller's `jit` takes no options from ours.
    """
    from jax._src import compiler

    plain = compiler.get_compile_options

    def mended(*, env_options_overrides: dict[str, str] | None = None, **others: Any) -> Any:
        options = {"xla_cpu_experimental_ynn_fusion_type": _WITHOUT_REDUCTIONS} | (env_options_overrides or {})
        return plain(env_options_overrides=options, **others)

    compiler.get_compile_options = mended  # type: ignore[assignment]


if jaxlib.__version__.startswith("0.10."):
    _keep_sums_from_ynnpack()
