"""A head's weight and bias as this rank's plain tensors, which they may have come as DTensors of."""

import torch.distributed as dist
from torch import Tensor

from grpo_jax.semantics.distributed.contracts import Bounds, bounds_of
from grpo_torch.arrays import WEIGHT_ADVICE, is_distributed
from grpo_torch.distributed.axes import Group


def own_rows(name: str, parameter: Tensor, tp: Group) -> Tensor:
    """A DTensor must be split by rows over the TP group, and over nothing else.

    On any other dimension of its mesh the ranks may hold different tokens, and the gradient would then claim to be
    complete when it is not.
    """
    if tp.handle is None or not is_distributed(parameter):
        return parameter
    from torch.distributed.tensor import DTensor, Shard  # which takes a second to import

    assert isinstance(parameter, DTensor)
    mesh, wanted = parameter.device_mesh, dist.get_process_group_ranks(tp.handle)
    placements = [placement for placement, size in zip(parameter.placements, mesh.shape, strict=True) if size > 1]
    if mesh.mesh.flatten().tolist() != wanted or placements != [Shard(0)] * (tp.size > 1):
        raise TypeError(
            f"{name} is a DTensor with placements {list(parameter.placements)} on ranks {mesh.mesh.tolist()}, but a "
            f"vocabulary shard must be [Shard(0)] on the ranks of tp_group, {wanted}. Under FSDP, call this from the "
            "head's own forward, where FSDP has gathered its part. Or drop tp_group. " + WEIGHT_ADVICE.format(name=name)
        )
    return parameter.to_local()


def declared_bounds(weight: Tensor, tp: Group) -> Bounds | None:
    """A DTensor's uneven shards are known without asking the other ranks."""
    if not is_distributed(weight):
        return None
    rows = -(-len(weight) // tp.size)
    return bounds_of([max(min(rows, len(weight) - rank * rows), 0) for rank in range(tp.size)])
