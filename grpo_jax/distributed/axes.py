"""The axes of a call on a device mesh.

Letters name the axes of an array: b for sequences, t for rows of logits, v for the vocabulary. Any other letter
is an axis that every shard holds whole.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from grpo_jax import arrays
from grpo_jax.semantics.axes import Axes, Axis
from grpo_jax.semantics.records import Batch, Record, RowStats, Softmax, map_arrays, present

Tree = TypeVar("Tree")
Names: TypeAlias = tuple[Hashable, ...]

LETTERS: dict[Axis, str] = {"batch": "b", "token": "t", "vocabulary": "v"}


def names_of(entry: object) -> Names:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else tuple(entry) if isinstance(entry, (tuple, list)) else (entry,)


@dataclasses.dataclass(frozen=True)
class MeshAxes(Axes[Array]):
    """The mesh axes that each letter is split over. Inside a shard, also its view of the others."""

    mesh: Mesh | AbstractMesh | None = None
    split: tuple[tuple[str, Names], ...] = ()
    num_vocab_tiles: int | None = None  # by default one for each shard

    @classmethod
    def of(cls, mesh: Mesh | AbstractMesh, letters: str, spec: Iterable[object]) -> "MeshAxes":
        return cls(mesh, tuple(zip(letters, map(names_of, spec), strict=False)))

    @classmethod
    def visible_in(cls, x: Array, letters: str) -> "MeshAxes | None":
        """How `x` is split, if its type or its buffers show it. Under jit with Auto axes only the compiler knows."""
        sharding = x.sharding if arrays.is_concrete(x) else jax.typeof(x).sharding
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            return None
        if (sharding.mesh.manual_axes or not arrays.is_concrete(x)) and not sharding.mesh.explicit_axes:
            return None
        return cls.of(sharding.mesh, letters, sharding.spec)

    def for_head(self, tokens: int, vocab: int) -> "MeshAxes":
        """Settles any mesh axis that splits both the hidden states and the weight's vocabulary.

        Under sequence parallelism the rows are gathered. Under FSDP it is whichever of the two operands is smaller.
        """
        split, shared = dict(self.split), set(self.names("b")) & set(self.names("v"))
        others = math.prod(present(self.mesh).shape[name] for name in set(self.names("bt")) - set(self.names("v")))
        if tokens > vocab * others:
            split["v"] = tuple(name for name in self.names("v") if name not in shared)
        columns = split.get("v", ())
        settled = {k: tuple(name for name in names if k == "v" or name not in columns) for k, names in split.items()}
        return dataclasses.replace(self, split=tuple(settled.items()))

    def names(self, letters: str) -> Names:
        return tuple(name for letter, names in self.split if letter in letters for name in names)

    def spec(self, letters: str) -> PartitionSpec:
        return PartitionSpec(*(self.names(letter) or None for letter in letters))

    def _start(self, axis: Axis, size: int) -> Array | int:
        """Where this shard's `size` entries begin."""
        return lax.axis_index(self.names(LETTERS[axis])) * size if self.degree(axis) > 1 else 0

    @property
    def tiles(self) -> int:
        degree = self.degree("vocabulary")
        return int(degree > 1) if self.num_vocab_tiles is None else self.num_vocab_tiles // degree

    def degree(self, axis: Axis) -> int:
        return math.prod(present(self.mesh).shape[name] for name in self.names(LETTERS[axis]))

    def first_column(self, columns: int) -> Array | int:
        return self._start("vocabulary", columns)

    def gather(self, arrays: Sequence[Array], axis: Axis, dim: int) -> Sequence[Array]:
        if self.degree(axis) == 1:
            return arrays
        return [lax.all_gather(x, self.names(LETTERS[axis]), axis=dim, tiled=True) for x in arrays]

    def own(self, x: Array, axis: Axis, dim: int) -> Array:
        size = x.shape[dim] // self.degree(axis)
        return lax.dynamic_slice_in_dim(x, self._start(axis, size), size, dim) if self.degree(axis) > 1 else x

    def total(self, count: Array | float, axis: Axis) -> Array:
        return self.sum_over(arrays.int32(count), LETTERS[axis])

    @property
    def sums_parameters(self) -> bool:
        return self.degree("batch") * self.degree("token") > 1

    def over_tokens(self, gradient: Array) -> Array:
        return self.sum_over(gradient, "bt")

    @property
    def sums_hidden(self) -> bool:
        return self.degree("vocabulary") > 1

    def over_columns(self, gradient: Array) -> Array:
        return self.sum_over(gradient, "v")

    @property
    def fixed_tiles(self) -> bool:
        return self.num_vocab_tiles is not None

    def sum_over(self, tree: Tree, letters: str) -> Tree:
        names = tuple(name for name in self.names(letters) if present(self.mesh).shape[name] > 1)
        return lax.psum(tree, names) if names else tree

    def to_rows(self, record: Record, rows: int, softmax: Softmax) -> tuple[Record, Softmax]:
        """Pads the small arrays to one token for each row. Slicing the logits to the tokens would copy them."""

        def own_rows(x: Array) -> Array:
            if x.ndim < 2:
                return x
            return self.own(arrays.pad_rows(x, softmax.offset, rows * self.degree("token")), "token", 1)

        if isinstance(record, Batch) and record.mask is None and record.actions is not None:
            record = record._replace(mask=jnp.ones(record.actions.shape, bool))  # type: ignore[assignment]
        return jax.tree.map(own_rows, record), softmax._replace(offset=0)

    def to_tokens(self, stats: RowStats[Array], batch: Batch[Array], softmax: Softmax) -> RowStats[Array]:
        if batch.actions is None:
            return stats
        window = slice(softmax.offset, softmax.offset + batch.actions.shape[1])
        return map_arrays(lambda x: self.gather([x], "token", 1)[0][:, window], stats)
