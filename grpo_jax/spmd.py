"""Runs a per-shard function on global arrays, so that no kernel ever makes XLA gather the logits.

Axes are named by letters: b for sequences, t for rows of logits, v for the vocabulary. Any other letter
is an axis that every shard holds whole. The first operand's sharding decides the layout.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from grpo_jax import arrays

Names = tuple[Any, ...]


def names_of(entry: Any) -> Names:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else tuple(entry) if isinstance(entry, (tuple, list)) else (entry,)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes that each letter is split over. Inside a shard, also its view of the others."""

    mesh: Any = None
    split: tuple[tuple[str, Names], ...] = ()

    @classmethod
    def of(cls, mesh: Any, letters: str, spec: Any) -> "Layout":
        return cls(mesh, tuple(zip(letters, map(names_of, spec), strict=False)))

    def names(self, letters: str) -> Names:
        return tuple(name for letter, names in self.split if letter in letters for name in names)

    def degree(self, letter: str) -> int:
        return math.prod(self.mesh.shape[name] for name in self.names(letter))

    def spec(self, letters: str) -> PartitionSpec:
        return PartitionSpec(*(self.names(letter) or None for letter in letters))

    def start(self, letter: str, size: int) -> Array | int:
        """Where this shard's `size` entries begin."""
        return lax.axis_index(self.names(letter)) * size if self.degree(letter) > 1 else 0

    def own(self, x: Array, letter: str, axis: int) -> Array:
        size = x.shape[axis] // self.degree(letter)
        return lax.dynamic_slice_in_dim(x, self.start(letter, size), size, axis) if self.degree(letter) > 1 else x

    def gather(self, x: Array, letter: str, axis: int) -> Array:
        return lax.all_gather(x, self.names(letter), axis=axis, tiled=True) if self.degree(letter) > 1 else x

    def total(self, x: Any, letters: str) -> Any:
        return lax.psum(x, self.names(letters)) if self.names(letters) else x


def visible_layout(x: Any, letters: str) -> Layout | None:
    """`x`'s layout if its type or its buffers show it. Under jit with Auto axes only the compiler knows."""
    sharding = x.sharding if arrays.is_concrete(x) else jax.typeof(x).sharding
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty or sharding.mesh.manual_axes:
        return None
    if not arrays.is_concrete(x) and not sharding.mesh.explicit_axes:
        return None
    return Layout.of(sharding.mesh, letters, sharding.spec)


def _letters(dims: Any, tree: Any) -> list[str]:
    """One string for each leaf. `dims` is a prefix of `tree`, and a leaf takes as many letters as it has axes."""
    each = jax.tree.map(lambda letters, part: [letters[: x.ndim] for x in jax.tree.leaves(part)], dims, tree)
    return jax.tree.leaves(each)


Flat = Callable[..., Sequence[Array]]
"""Takes a `Layout`, then arrays."""


def _on_mesh(local: Flat, layout: Layout, ins: list[str], outs: list[str], operands: Sequence[Array]) -> Any:
    specs, mesh = tuple(map(layout.spec, ins)), layout.mesh
    if mesh.explicit_axes:  # shard_map insists that these axes match already
        explicit = Layout(mesh, tuple((k, tuple(n for n in v if n in mesh.explicit_axes)) for k, v in layout.split))
        targets = [NamedSharding(mesh, explicit.spec(letters)) for letters in ins]
        operands = [jax.sharding.reshard(x, target) for x, target in zip(operands, targets, strict=True)]
    return jax.shard_map(
        lambda *xs: list(local(layout, *xs)),
        mesh=mesh,
        in_specs=specs,
        out_specs=list(map(layout.spec, outs)),
        check_vma=False,
    )(*operands)


def _chosen_layout(mesh: Any, ins: list[str], operands: Sequence[Any]) -> Layout:
    """The layout that the compiler propagated to the first operand, and to the first with a vocabulary."""
    split: dict[str, Names] = {}
    for letters, x in zip(ins, operands, strict=True):
        for letter, size, entry in zip(letters, x.shape, (*x.sharding.spec, *[None] * x.ndim), strict=False):
            if letter in split or not (letter in "btv" or letter.isupper()):
                continue
            split[letter] = names_of(entry)
            if size % math.prod(mesh.shape[name] for name in split[letter]):
                warnings.warn(
                    f"An axis of {size} is split unevenly over {entry}, so it is gathered. Pad it.",
                    stacklevel=2,
                )
                split[letter] = ()
    return Layout(mesh, tuple(split.items()))


def _sharding_rule(letters: Sequence[str], shapes: Sequence[Any], inputs: int) -> str:
    """Ties together the axes that can be split; every other axis is a factor of its own."""
    sizes: dict[str, int] = {}
    words = []
    for index, (own, x) in enumerate(zip(letters, shapes, strict=True)):
        tied = [(k in "btv" or k.isupper()) and sizes.setdefault(k, n) == n for k, n in zip(own, x.shape, strict=True)]
        words.append(" ".join(k if tied[axis] else f"f{index}_{axis}" for axis, k in enumerate(own)))
    return f"{', '.join(words[:inputs])} -> {', '.join(words[inputs:])}"


def _by_compiler(local: Flat, ins: list[str], outs: list[str], level: int = 0) -> Callable[..., Any]:
    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        layout = _chosen_layout(mesh, ins, operands)
        shardings = [tuple(NamedSharding(mesh, layout.spec(letters)) for letters in side) for side in (outs, ins)]
        return mesh, lambda *xs: tuple(local(layout, *xs)), *shardings

    @jax.custom_batching.custom_vmap
    def call(*operands: Array) -> Any:
        whole = jax.jit(lambda *xs: tuple(local(Layout(), *xs)), inline=True)
        partitioned = custom_partitioning(lambda *xs: whole(*xs))
        partitioned.def_partition(
            partition,
            infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
            sharding_rule=_sharding_rule([*ins, *outs], [*operands, *jax.eval_shape(whole, *operands)], len(ins)),
        )
        return partitioned(*operands)

    @call.def_vmap
    def _(size: int, batched: Sequence[bool], *operands: Array) -> Any:
        letter, axes = chr(ord("A") + level), tuple(0 if flag else None for flag in batched)

        def mapped(layout: Layout, *xs: Array) -> Sequence[Array]:
            return jax.vmap(lambda *ys: local(layout, *ys), axes)(*xs)

        wider = [letter * flag + letters for flag, letters in zip(batched, ins, strict=True)]
        return _by_compiler(mapped, wider, [letter + x for x in outs], level + 1)(*operands), (True,) * len(outs)

    return call


def run(
    local: Callable[..., Any],
    layout: Layout | None,
    interpreted: bool,
    in_dims: Any,
    out_dims: Any,
    *operands: Any,
) -> Any:
    """`local(layout, *shards)` on every shard. Without a `layout`, the compiler's choice is followed."""
    context = jax.sharding.get_abstract_mesh()
    if layout is None and (jax.device_count() == 1 or interpreted or context.manual_axes):
        # The partitioner cannot wrap the interpreter, and inside a shard_map the caller has split the work.
        return local(Layout(), *operands)
    leaves, structure = jax.tree.flatten(operands)
    plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    results = jax.eval_shape(lambda *xs: local(Layout(), *xs), *plain)
    ins, outs = _letters(in_dims, operands), _letters(out_dims, results)

    def flat(shard: Layout, *xs: Array) -> list[Array]:
        return jax.tree.leaves(local(shard, *jax.tree.unflatten(structure, xs)))

    values = _by_compiler(flat, ins, outs)(*leaves) if layout is None else _on_mesh(flat, layout, ins, outs, leaves)
    return jax.tree.unflatten(jax.tree.structure(results), values)


def replicated(x: Any) -> Any:
    """Gathers a small array whose type is sharded; such an array cannot be sliced across shards."""
    if not isinstance(x, Array) or not jax.typeof(x).sharding.mesh.explicit_axes:
        return x
    layout: Any = visible_layout(x, "")
    return x if layout is None else jax.sharding.reshard(x, NamedSharding(layout.mesh, PartitionSpec()))
