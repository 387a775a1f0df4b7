"""The shared formulas and their constants, compiled so that a kernel can call them."""

import ast
import functools
import inspect
import linecache
import types
from collections.abc import Hashable
from typing import Any

import torch
import triton
import triton.language as tl

from grpo_jax.semantics.formulas import attention as host_attention
from grpo_jax.semantics.formulas import divergence as host_divergence
from grpo_jax.semantics.formulas import fused as host_fused
from grpo_jax.semantics.formulas import score_ids as host_score_ids
from grpo_jax.semantics.formulas import softmax as host_softmax
from grpo_jax.semantics.formulas import terms as host_terms
from grpo_jax.semantics.objective import Variant
from grpo_torch.kernels.triton.launch import INTERPRETED


class DeviceOps:
    """`tl` as a value. The compiler takes a class as an argument, but not a module."""

    abs, exp, exp2, fma, log2 = tl.abs, tl.exp, tl.exp2, tl.fma, tl.log2
    maximum, where, zeros_like = tl.maximum, tl.where, tl.zeros_like
    minimum, max, sum, expand_dims, broadcast_to = tl.minimum, tl.max, tl.sum, tl.expand_dims, tl.broadcast_to


def _jit(function: types.FunctionType, module: types.ModuleType) -> object:
    """A shared function, defined again in `module` without its annotations, which Triton would try to evaluate."""
    (definition,) = ast.parse(inspect.getsource(function)).body
    assert isinstance(definition, ast.FunctionDef)
    definition.returns = None
    for argument in definition.args.args:
        argument.annotation = None
    source, file = ast.unparse(definition) + "\n", f"<{module.__name__}.{definition.name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads the source
    exec(compile(source, file, "exec"), vars(module))
    return triton.jit(getattr(module, definition.name))


@functools.cache
def _compiled(module: types.ModuleType) -> Any:
    """A copy of a semantics module whose functions, and the constants they name, a kernel can use."""
    if INTERPRETED:
        return module
    copy = types.ModuleType(module.__name__)
    for name, value in vars(module).items():
        if isinstance(value, (int, float)):
            setattr(copy, name, tl.constexpr(value))
        elif isinstance(value, types.FunctionType) and value.__module__ == module.__name__:
            setattr(copy, name, _jit(value, copy))
        elif isinstance(value, types.FunctionType) and value.__module__ == host_softmax.__name__:
            setattr(copy, name, getattr(_compiled(host_softmax), name))
    return copy


XP = tl if INTERPRETED else tl.constexpr(DeviceOps)
sm = _compiled(host_softmax)
terms = _compiled(host_terms)
fused = _compiled(host_fused)
dv = _compiled(host_divergence)
score_ids = _compiled(host_score_ids)
att = _compiled(host_attention)
EXCLUDED = tl.constexpr(host_softmax.EXCLUDED)
LOWEST = tl.constexpr(host_softmax.LOWEST)
CUSTOM = tl.constexpr(host_terms.CUSTOM)
IN_INTERPRETER = tl.constexpr(INTERPRETED)
RUNS_PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)


def formulas(variant: Variant) -> dict[str, Hashable]:
    """The compile-time arguments of a kernel that evaluates the objective."""
    surrogate, estimator = (getattr(terms, formula.__name__) for formula in host_terms.formulas_of(variant))
    return {"SURROGATE": surrogate, "ESTIMATOR": estimator, "VARIANT": variant}
