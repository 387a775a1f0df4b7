"""The exchange of sizes, settings and checksums across a TP × DP grid, before any other collective."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from grpo_jax.semantics.arguments.operands import Operands
from grpo_jax.semantics.arguments.validators import LossContractError, flag
from grpo_jax.semantics.distributed.contracts import Bounds, bounds_of
from grpo_jax.semantics.distributed.preflight import Report, require_agreement, run_and_exchange
from grpo_torch.distributed.axes import Group

T = TypeVar("T")


class Rank(NamedTuple):
    dp: int
    tp: int

    def __str__(self) -> str:
        return f"DP rank {self.dp}, TP rank {self.tp}"


class Layout(NamedTuple):
    """This rank's operands, every TP rank's columns, and every DP rank's sequences."""

    operands: Operands[Tensor]
    vocabulary: Bounds
    sequences: Bounds


class Claims(NamedTuple, Generic[T]):
    """What a rank made of its arguments. The reports are asked for only if they will be sent, as they cost syncs."""

    value: T
    everywhere: Callable[[], Report]  # must be equal on all ranks
    within_tp: Callable[[], Report] = dict  # must be equal within each TP group


def _group(given: object) -> Group:
    """A bad group counts as none until `Preflight` has told the ranks that it can still reach."""
    if given is None or not isinstance(given, dist.ProcessGroup):
        return Group()
    return Group(given, given.rank(), given.size())


class Preflight:
    """This rank's two groups, and the exchanges across both. `like` gives the device that NCCL must use."""

    def __init__(self, tp_group: object, dp_group: object, preflight: object, *like: object) -> None:
        self._given_groups, self._given_flag = {"tp_group": tp_group, "dp_group": dp_group}, preflight
        self.tp, self.dp = _group(tp_group), _group(dp_group)
        turned_off = isinstance(preflight, (bool, np.bool_)) and not preflight
        self.enabled = not turned_off and not (self.tp.alone and self.dp.alone)
        self._device = next((x.device.index for x in like if isinstance(x, Tensor) and not x.is_cpu), None)

    def _check_own_arguments(self) -> None:
        flag("preflight", self._given_flag)
        for name, group in self._given_groups.items():
            if group is not None and not isinstance(group, dist.ProcessGroup):
                raise LossContractError(f"{name} must be None or a process group that holds this rank, got {group!r}.")
        if self.tp.handle is not None and self.dp.handle is not None:
            tp, dp = (set(dist.get_process_group_ranks(group.handle)) for group in (self.tp, self.dp))
            if len(tp & dp) > 1:
                raise LossContractError(f"tp_group and dp_group may share only this rank, but share {sorted(tp & dp)}.")

    def _exchange(self, report: Report) -> dict[Rank, Report]:
        with torch.accelerator.device_index(self._device):
            rows = self.dp.gather_objects(self.tp.gather_objects(report))
        return {Rank(dp, tp): report for dp, row in enumerate(rows) for tp, report in enumerate(row)}

    def _share(self, step: Callable[[], tuple[T, Report]]) -> tuple[T, dict[Rank, Report]]:
        """`step`'s value and all ranks' reports, which without a preflight are taken to be like this one's."""

        def checked() -> tuple[T, Report]:
            self._check_own_arguments()
            return step()

        if self.enabled:
            return run_and_exchange(checked, self._exchange)
        value, report = checked()
        return value, {Rank(dp, tp): report for dp in range(self.dp.size) for tp in range(self.tp.size)}

    def _require_within_tp(self, reports: dict[Rank, Report]) -> None:
        for dp in range(self.dp.size):
            require_agreement({rank: report for rank, report in reports.items() if rank.dp == dp})

    def layout(self, parse: Callable[[], Operands[Tensor]], cu_seqlens: object) -> Layout:
        """`parse` checks this rank's operands."""

        def sizes() -> tuple[Operands[Tensor], Report]:
            own = parse()
            sequences = len(own.inputs.scores) if cu_seqlens is None else len(cast(Tensor, cu_seqlens)) - 1
            return own, {"columns": own.columns, "sequences": sequences}

        operands, shared = self._share(sizes)
        reports = cast(dict[Rank, dict[str, int]], shared)
        columns = [
            [report["columns"] for rank, report in reports.items() if rank.dp == dp] for dp in range(self.dp.size)
        ]
        if self.enabled:
            require_agreement({f"DP rank {dp}": {"vocabulary shards": row} for dp, row in enumerate(columns)})
            self._require_within_tp({rank: {"sequences": report["sequences"]} for rank, report in reports.items()})
        sequences = bounds_of([reports[Rank(dp, 0)]["sequences"] for dp in range(self.dp.size)])
        return Layout(operands, bounds_of(columns[0]), sequences)

    def agree(self, step: Callable[[], Claims[T]]) -> T:
        """`step`'s value. If it raises on one rank, or the ranks' claims differ, all of them raise."""
        if not self.enabled:
            self._check_own_arguments()
            return step().value

        def reporting() -> tuple[T, Report]:
            value, everywhere, within_tp = step()
            return value, {"everywhere": everywhere(), "within_tp": within_tp() if self.tp.size > 1 else {}}

        value, reports = self._share(reporting)
        require_agreement({rank: cast(Report, report["everywhere"]) for rank, report in reports.items()})
        self._require_within_tp({rank: cast(Report, report["within_tp"]) for rank, report in reports.items()})
        return value
