"""Looking up operators by name, and loss backends by contract."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias

from grpo_jax.semantics.arguments.validators import LossContractError, choice, number
from grpo_jax.semantics.distributed.contract_calls import require_contract
from grpo_jax.semantics.distributed.contracts import GRPOLossContract
from grpo_jax.semantics.kernels.backends import Backend, BackendTable, Device
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.result import GRPOLossResult

Supports: TypeAlias = Callable[[GRPOLossContract], str | None]


class Op(Protocol[A]):
    """Computes the loss that a contract declares. The arguments of `apply` differ between the twins."""

    @property
    def apply(self) -> Callable[..., GRPOLossResult[A]]: ...


@dataclasses.dataclass(frozen=True)
class LossOp(Generic[A]):
    """A backend's answer to a contract: call `op.apply`."""

    op: Op[A]
    backend: str


class _Entry(NamedTuple, Generic[A]):
    op: Op[A]
    supports: Supports
    priority: float
    only_if_named: bool = False


class KernelRegistry(Generic[Device, A]):
    """One for each framework. `contract_op(backend)` builds the op of a backend in the table."""

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]],
        contract_op: Callable[[str | None], Op[A]],
        backends: BackendTable[Device, A],
    ) -> None:
        self._functions, self._contract_op, self._backends = dict(functions), contract_op, backends
        self._registered: dict[str, _Entry[A]] = {}

    def _entries(self) -> dict[str, _Entry[A]]:
        table, device = self._backends, self._backends.default_device()

        def built_in(place: int, row: Backend[Device, A]) -> _Entry[A]:
            # Below 0, so that a backend registered with the default priority wins.
            hidden = row.needs_gpu and not table.is_gpu(device)
            return _Entry(self._contract_op(row.name), lambda contract: row.obstacle(device), -1 - place, hidden)

        return {**{row.name: built_in(place, row) for place, row in enumerate(table.rows)}, **self._registered}

    def get_op(self, name: Literal["grpo_loss", "ratio_kl"]) -> Callable[..., Any]:
        """The twin's function of this name."""
        return self._functions[choice("op", name, self._functions)]

    def register_loss_backend(self, name: str, op: Op[A], *, supports: Supports, priority: float = 0) -> None:
        """Offers `op` for each contract where `supports` gives None, not a reason. The highest priority wins."""
        taken = [*(row.name for row in self._backends.rows), *self._registered]
        if not isinstance(name, str) or not name or name in taken:
            raise ValueError(f"name must be a new, non-empty string, got {name!r}. Taken: {taken}.")
        if not callable(getattr(op, "apply", None)):
            raise TypeError(f"op must have an apply method, got {type(op).__name__}.")
        if not callable(supports):
            raise TypeError(f"supports must be a function from a contract to None or a reason, got {supports!r}.")
        self._registered[name] = _Entry(op, supports, number("priority", priority))

    def get_loss_op(self, contract: GRPOLossContract, backend: str | None = None) -> LossOp[A]:
        """The named backend, which must support the contract, or else the best one that does."""
        require_contract(contract)
        entries = self._entries()
        if backend is not None:
            entry = entries[choice("backend", backend, entries)]
            if (reason := entry.supports(contract)) is not None:
                raise LossContractError(f"backend={backend!r} does not support this contract: {reason}")
            return LossOp(entry.op, backend)
        ranked = sorted(entries.items(), key=lambda item: -item[1].priority)
        name, entry = next(
            (name, entry) for name, entry in ranked if not entry.only_if_named and entry.supports(contract) is None
        )
        # A contract names no device, so a built-in op makes its final choice when it sees the arrays.
        return LossOp(entry.op if name in self._registered else self._contract_op(None), name)
