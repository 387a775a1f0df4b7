"""Looking up operators by name, and loss backends by contract."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from grpo_jax.semantics.contracts import GRPOLossContract, LossContractError
from grpo_jax.semantics.options import choice, number
from grpo_jax.semantics.parallel import require_contract

Supports = Callable[[GRPOLossContract], str | None]


@dataclasses.dataclass(frozen=True)
class LossOp:
    """A backend's answer to a contract: call `op.apply`."""

    op: Any
    backend: str


@dataclasses.dataclass(frozen=True)
class _Entry:
    op: Any
    supports: Supports
    priority: float


class KernelRegistry:
    """One for each framework. `contract_op(backend)` builds the op of a built-in backend."""

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]],
        contract_op: Callable[[str | None], Any],
        built_in: Mapping[str, Supports],
        tuned_is_default: Callable[[], bool],
    ) -> None:
        self._functions = dict(functions)
        self._contract_op = contract_op
        self._tuned, _ = self._built_in = tuple(built_in)
        self._tuned_is_default = tuned_is_default
        # Below 0, so that a backend registered with the default priority wins.
        self._entries = {
            name: _Entry(contract_op(name), supports, -1 - place)
            for place, (name, supports) in enumerate(built_in.items())
        }

    def get_op(self, name: str) -> Callable[..., Any]:
        """The function `"grpo_loss"` or `"ratio_kl"`."""
        return self._functions[choice("op", name, self._functions)]

    def register_loss_backend(self, name: str, op: Any, *, supports: Supports, priority: float = 0) -> None:
        """Offers `op` for each contract where `supports` gives None, not a reason. The highest priority wins."""
        if not isinstance(name, str) or not name or name in self._entries:
            raise ValueError(f"name must be a new, non-empty string, got {name!r}. Taken: {list(self._entries)}.")
        if not callable(getattr(op, "apply", None)):
            raise TypeError(f"op must have an apply method, got {type(op).__name__}.")
        if not callable(supports):
            raise TypeError(f"supports must be a function from a contract to None or a reason, got {supports!r}.")
        self._entries[name] = _Entry(op, supports, number("priority", priority))

    def get_loss_op(self, contract: GRPOLossContract, backend: str | None = None) -> LossOp:
        """The named backend, which must support the contract, or else the best one that does."""
        require_contract(contract)
        if backend is not None:
            entry = self._entries[choice("backend", backend, self._entries)]
            if (reason := entry.supports(contract)) is not None:
                raise LossContractError(f"backend={backend!r} does not support this contract: {reason}")
            return LossOp(entry.op, backend)
        ranked = sorted(self._entries.items(), key=lambda item: -item[1].priority)
        name, entry = next(
            (name, entry)
            for name, entry in ranked
            if (name != self._tuned or self._tuned_is_default()) and entry.supports(contract) is None
        )
        # A contract names no device, so a built-in op makes its final choice when it sees the arrays.
        return LossOp(self._contract_op(None) if name in self._built_in else entry.op, name)
