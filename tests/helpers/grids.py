"""A rank's place among the processes that `test_ranks` starts."""

from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

ARGS = SimpleNamespace()  # the script's arguments
NORMALIZERS = [{}, {"normalizer": "per_sequence_then_mean"}, {"normalizer": "fixed_constant", "denominator": 999.0}]


def grid(tp, dp):
    """This rank's place when the world is cut into grids of dp × tp."""
    ranks, rank = np.arange(dist.get_world_size()).reshape(-1, dp, tp), dist.get_rank()
    tp_group, dp_group = (
        dist.new_subgroups_by_enumeration(sets.reshape(-1, size).tolist())[0] if size > 1 else None
        for sets, size in ((ranks, tp), (ranks.swapaxes(1, 2), dp))
    )
    groups = {"tp_group": tp_group, "dp_group": dp_group}
    return SimpleNamespace(tp=tp, dp=dp, tp_rank=rank % tp, dp_rank=rank // tp % dp, groups=groups)


def cuts(size, parts, rank, unit=None):
    """Equal parts or, with a unit, one unit for each rank but the last."""
    edges = [i * (unit or size // parts) for i in range(parts)] + [size]
    return slice(edges[rank], edges[rank + 1])


def on_device(case):
    def convert(x):
        if isinstance(x, dict):
            return on_device(x)
        if isinstance(x, np.ndarray) and x.dtype.name == "bfloat16":
            return convert(x.astype(np.float32)).bfloat16()
        return torch.tensor(x, device=ARGS.device) if isinstance(x, np.ndarray) else x

    return {name: convert(value) for name, value in case.items()}


def own_sequences(case, rows):
    return {
        k: own_sequences(v, rows) if isinstance(v, dict) else v[rows] if isinstance(v, torch.Tensor) else v
        for k, v in case.items()
    }
