"""Where a model's passes run: on one device, or with a tree for each data-parallel shard of a mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from grpo_jax.arrays import is_concrete
from grpo_jax.distributed.axes import Names, names_of

Tree = TypeVar("Tree")

_DATA_AXES = ("data", "dp", "fsdp", "batch")


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Mesh | None = None
    data: Names = ()  # the axes that split the trees

    def degree(self, axes: Names) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[name] for name in axes)

    @property
    def shards(self) -> int:
        return self.degree(self.data)

    def spec(self, *others: Names) -> PartitionSpec:
        """Of an array with an entry for each shard on its first axis."""
        return PartitionSpec(*(axes or None for axes in (self.data, *others)))

    @property
    def by_shard(self) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, self.spec())

    def axes_for(self, heads: int) -> Names:
        """As many of the other axes as can split so many heads."""
        axes: Names = ()
        for name in () if self.mesh is None else self.mesh.axis_names:
            axes += (name,) * (name not in self.data and heads % self.degree((*axes, name)) == 0)
        return axes

    def on_shards(self, local: Callable[..., Array], out: PartitionSpec, *given: tuple[Any, PartitionSpec]) -> Array:
        operands, specs = zip(*given, strict=True)
        if (mesh := self.mesh) is None:
            return local(*operands)
        if mesh.explicit_axes:  # shard_map insists that these axes match already
            explicit = [[tuple(n for n in names_of(x) if n in mesh.explicit_axes) or None for x in s] for s in specs]
            operands = jax.reshard(operands, tuple(NamedSharding(mesh, PartitionSpec(*spec)) for spec in explicit))
        return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=out)(*operands)

    def gradient_shardings(self, params: Sequence[Array]) -> list[Sharding | None]:
        """Each parameter's own. One that has not been placed is where the others are, or on the whole mesh."""
        own = [x.sharding if is_concrete(x) and x.committed else None for x in params]
        usual = next(filter(None, own), None) if self.mesh is None else NamedSharding(self.mesh, PartitionSpec())
        return [sharding or usual for sharding in own]


@functools.lru_cache
def effect_of(sharding: Sharding | None) -> Hashable:
    """The same for shardings that differ only in axes of one device, which the compiler drops from its results."""
    if not isinstance(sharding, NamedSharding) or sharding.mesh.explicit_axes:
        return sharding
    mesh = sharding.mesh
    split = [
        (axis, name) for axis, entry in enumerate(sharding.spec) for name in names_of(entry) if mesh.shape[name] > 1
    ]
    return mesh, sharding.memory_kind, *split


def _named(arrays: object) -> list[NamedSharding]:
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(arrays))
    return [x for x in shardings if isinstance(x, NamedSharding) and x.mesh.size > 1]


def placement_of(params: object, input_ids: object, mesh: object = None, data_axes: object = None) -> Placement:
    """By default, the trees are split as the rows of `input_ids` are, or else over the axes that look data-parallel."""
    of_ids, of_params = _named(input_ids), _named(params)
    if mesh is None:
        mesh = next((x.mesh for x in (*of_params, *of_ids)), jax.sharding.get_mesh())
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}.")
    if data_axes is not None:
        if not set(data := names_of(data_axes)) <= set(mesh.axis_names) or len(set(data)) < len(data):
            raise ValueError(f"data_axes must be some of the mesh's axes {mesh.axis_names}, got {data_axes!r}.")
    elif not (data := tuple(n for x in of_ids if x.mesh == mesh for entry in x.spec[:1] for n in names_of(entry))):
        in_use = {name for x in of_params for entry in x.spec for name in names_of(entry)}
        data = tuple(name for name in mesh.axis_names if name in _DATA_AXES or name not in in_use)
    return Placement(mesh, data) if mesh.size > 1 else Placement()
