"""The ranks that DDP, FSDP or DeepSpeed tie to this one."""

from collections.abc import Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn

from grpo_torch.arrays import is_distributed
from grpo_torch.models.model import Model

T = TypeVar("T")

_FSDP2_GROUPS: WeakKeyDictionary[nn.Module, list["dist.ProcessGroup"]] = WeakKeyDictionary()


def _is_a(module: nn.Module, name: str) -> bool:
    """By name, as DeepSpeed may be missing, and FSDP is slow to import."""
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _fsdp2_groups(wrapper: nn.Module) -> list["dist.ProcessGroup"]:
    """Only a sharded parameter shows its mesh, and a forward pass may leave all of them gathered."""
    if wrapper not in _FSDP2_GROUPS:
        for module in wrapper.modules():
            if _is_a(module, "FSDPModule"):
                module.reshard()  # type: ignore[operator]
        meshes = [x.device_mesh for x in wrapper.parameters() if is_distributed(x)]  # type: ignore[attr-defined]
        _FSDP2_GROUPS[wrapper] = max(meshes, key=lambda mesh: mesh.size()).get_all_groups() if meshes else []
    return _FSDP2_GROUPS[wrapper]


def _groups_of(wrapper: nn.Module) -> list["dist.ProcessGroup"] | None:
    """Those over which it averages gradients, if it is a wrapper."""
    if isinstance(wrapper, nn.parallel.DistributedDataParallel):
        return [wrapper.process_group]
    if _is_a(wrapper, "DeepSpeedEngine"):
        return [wrapper.data_parallel_group]  # type: ignore[list-item]
    if _is_a(wrapper, "FullyShardedDataParallel"):
        replicas = getattr(wrapper, "_inter_node_pg", None)  # of hybrid sharding, which has no public name
        return [wrapper.process_group, *filter(None, [replicas])]  # type: ignore[list-item]
    return _fsdp2_groups(wrapper) if _is_a(wrapper, "FSDPModule") else None


def needs_every_backward(model: Model) -> bool:
    """With mixed precision, FSDP1 does not reduce its gradients after a forward pass whose graph was dropped."""
    return "FullyShardedDataParallel" in model.class_names


def is_sharded(model: Model) -> bool:
    """Whether FSDP or ZeRO-3 may hold a layer's weight only while that layer runs."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    by_fsdp = not model.class_names.isdisjoint(("FSDPModule", "FullyShardedDataParallel"))
    return by_fsdp or any(hasattr(parameter, "ds_id") for parameter in model.inner.parameters())


class Wrapping:
    def __init__(self, model: Model) -> None:
        modules = model.modules if dist.is_available() and dist.is_initialized() else []
        self.peers = self.groups = next(filter(None, map(_groups_of, modules)), [])
        if modules and not self.peers:  # ZeRO-3 gathers parameters also for a model that is called without its engine
            self.peers = [*filter(None, [getattr(next(model.inner.parameters(), None), "ds_process_group", None)])]

    def greatest(self, values: Sequence[float], device: torch.device) -> list[float]:
        """Of each value, over the ranks. Those must make the same passes, so they decide on them together."""
        if not self.peers:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float32, device=device)
        for group in self.peers:
            dist.all_reduce(shared, dist.ReduceOp.MAX, group)
        return shared.tolist()

    def gathered(self, own: T) -> list[T]:
        """Every rank's, in the same order on all."""
        values = [own]
        for group in self.peers:
            lists = [list[T]()] * group.size()
            dist.all_gather_object(lists, values, group)
            values = [value for theirs in lists for value in theirs]
        return values

    def averaged_ranks(self, dp_group: "dist.ProcessGroup") -> int:
        """Of how many of these ranks the wrapper takes the mean gradient, where the loss needs their sum."""
        ranks, count = set(dist.get_process_group_ranks(dp_group)), 1
        for group in self.groups:
            count *= len(ranks.intersection(dist.get_process_group_ranks(group)))
        return count
