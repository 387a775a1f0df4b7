"""The caller's surrogate under torch.compile: kept for an operator to call, or else traced."""

from collections.abc import Sequence
from types import FunctionType

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from grpo_jax.semantics.arguments.surrogate import CustomSurrogate
from grpo_jax.semantics.records import CustomTerms
from grpo_torch.arrays import xp

REGISTERED: list[CustomSurrogate] = []  # an operator takes a place in this list for a function


@torch.compiler.assume_constant_result
def _place_of(function: FunctionType, *names: str) -> int:
    if (custom := CustomSurrogate(function, names)) not in REGISTERED:
        REGISTERED.append(custom)
    vars(function)["_grpo_identity"] = hex(id(function))
    return REGISTERED.index(custom)


def register(custom: CustomSurrogate) -> int | None:
    """An operator keeps one function object, so each costs a compilation. Those that are made anew get traced.

    The compiler tells functions apart only by their code, and by what traced code reads of them. So a kept function
    gets an attribute of its own, which is read here. A copy may inherit that, and so the defaults are read too.
    """
    function = custom.function
    if not isinstance(function, FunctionType) or "<" in function.__code__.co_qualname:
        return None
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        if isinstance(default, (int, float)):
            guard_scalar(default)
    place = _place_of(function, *custom.names)
    return place if function._grpo_identity.startswith("0x") else None  # type: ignore[attr-defined]


@torch.compiler.assume_constant_result
def is_checking_for_nan() -> bool:
    return torch.is_anomaly_check_nan_enabled()


@torch.compiler.assume_constant_result
def check_for_nan(on: bool) -> bool:
    """Takes effect while the code is traced, and leaves nothing in the graph."""
    torch.set_anomaly_enabled(torch.is_anomaly_enabled(), on)
    return on


def traced_terms(custom: CustomSurrogate, arguments: Sequence[Tensor]) -> CustomTerms[Tensor]:
    """As torch.compile can trace it, which it cannot while anomaly detection reads the values of each derivative."""
    checked = is_checking_for_nan()

    def token_loss(*scalars: Tensor) -> Tensor:
        loss = custom.loss(xp, *scalars)
        check_for_nan(False)  # only now, as the caller's code may fail to trace
        return loss

    slopes, loss = torch.vmap(torch.func.grad_and_value(token_loss, custom.differentiated))(*arguments)
    check_for_nan(checked)
    return CustomTerms(loss.detach(), *[slope.detach() for slope in slopes])
