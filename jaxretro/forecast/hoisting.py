"""Moving out of a loop what is the same at every turn. XLA does not, on a GPU."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Literal, Var


def hoisted(body: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """`body`, for arguments like `first`, with the steps that depend on none of them done here and now."""
    closed, shapes = jax.make_jaxpr(body, return_shape=True)(*first)
    program, known = closed.jaxpr, set(closed.jaxpr.constvars)
    now, later = [], []
    for step in program.eqns:
        fixed = not step.effects and all(isinstance(var, Literal) or var in known for var in step.invars)
        # A broadcast costs nothing where it is used, and memory anywhere else.
        if fixed and _size(step.outvars) <= _size(step.invars):
            known.update(step.outvars)
            now.append(step)
        else:
            later.append(step)
    needed = [var for step in later for var in step.invars] + list(program.outvars)
    made = {var for step in now for var in step.outvars}
    passed = list(dict.fromkeys(var for var in needed if isinstance(var, Var) and var in made))
    info = program.debug_info.with_unknown_names()
    early = program.replace(eqns=now, outvars=passed, debug_info=info)
    late = program.replace(eqns=later, invars=[*program.invars, *passed], debug_info=info)
    values = jax.core.eval_jaxpr(early, closed.consts, *jax.tree.leaves(first))

    def turn(*arguments: Any) -> Any:
        results = jax.core.eval_jaxpr(late, closed.consts, *jax.tree.leaves(arguments), *values)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return turn


def _size(variables: list[Any]) -> int:
    return sum(var.aval.size for var in variables)
