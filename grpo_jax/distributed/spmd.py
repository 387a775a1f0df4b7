"""Runs a per-shard function on global arrays, so that no kernel ever makes XLA gather the logits.

The first operand's sharding decides how the work is split. `dims` give each array's axes in the letters of
`distributed.axes`.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar, cast

import jax
from jax import Array, ShapeDtypeStruct
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from grpo_jax import arrays
from grpo_jax.distributed.axes import MeshAxes, Names, names_of
from grpo_jax.semantics.records import present

T = TypeVar("T")
Shardings: TypeAlias = tuple[NamedSharding, ...]


def _letters(dims: object, tree: object) -> list[str]:
    """One string for each leaf. `dims` follows the tuples in `tree`, by type where a union has several."""
    if isinstance(dims, dict):
        return [] if tree is None else _letters(dims[type(tree)], tree)
    if isinstance(dims, str):
        return [dims[: x.ndim] for x in jax.tree.leaves(tree)]
    pairs = () if tree is None else zip(cast(Sequence[object], dims), cast(Sequence[object], tree), strict=True)
    return [letters for pair in pairs for letters in _letters(*pair)]


Flat = Callable[..., Sequence[Array]]
"""Takes `MeshAxes`, then arrays."""


def _on_mesh(
    local: Flat, axes: MeshAxes, ins: list[str], outs: list[str], operands: Sequence[Array]
) -> Sequence[Array]:
    mesh = present(axes.mesh)
    if mesh.explicit_axes:  # shard_map insists that these axes match already
        explicit = MeshAxes(mesh, tuple((k, tuple(n for n in v if n in mesh.explicit_axes)) for k, v in axes.split))
        targets = [NamedSharding(mesh, explicit.spec(letters)) for letters in ins]
        operands = [jax.sharding.reshard(x, target) for x, target in zip(operands, targets, strict=True)]
    return jax.shard_map(
        lambda *xs: list(local(axes, *xs)),
        mesh=mesh,
        in_specs=tuple(map(axes.spec, ins)),
        out_specs=list(map(axes.spec, outs)),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(*operands)


def _chosen_axes(mesh: Mesh, ins: list[str], operands: Sequence[ShapeDtypeStruct]) -> MeshAxes:
    """The split that the compiler propagated to the first operand, and to the first with a vocabulary."""
    split: dict[str, Names] = {}
    for letters, x in zip(ins, operands, strict=True):
        for letter, size, entry in zip(letters, x.shape, (*x.sharding.spec, *[None] * x.ndim), strict=False):
            if letter in split or not (letter in "btv" or letter.isupper()):
                continue
            split[letter] = names_of(entry)
            if size % math.prod(mesh.shape[name] for name in split[letter]):
                warnings.warn(
                    f"An axis of {size} is split unevenly over {entry}, so it is gathered. Pad it.", stacklevel=2
                )
                split[letter] = ()
    axes = MeshAxes(mesh, tuple(split.items()))
    return axes.for_head(math.prod(operands[0].shape[-3:-1]), operands[1].shape[-2]) if ins[0].endswith("bt_") else axes


def _sharding_rule(letters: Sequence[str], shapes: Sequence[Array], inputs: int) -> str:
    """Ties together the axes that can be split; every other axis is a factor of its own."""
    sizes: dict[str, int] = {}
    words = []
    for index, (own, x) in enumerate(zip(letters, shapes, strict=True)):
        tied = [(k in "btv" or k.isupper()) and sizes.setdefault(k, n) == n for k, n in zip(own, x.shape, strict=True)]
        words.append(" ".join(k if tied[axis] else f"f{index}_{axis}" for axis, k in enumerate(own)))
    return f"{', '.join(words[:inputs])} -> {', '.join(words[inputs:])}"


def _by_compiler(local: Flat, ins: list[str], outs: list[str], level: int = 0) -> Flat:
    def partition(
        mesh: Mesh, operands: Sequence[ShapeDtypeStruct], results: object
    ) -> tuple[Mesh, Flat, Shardings, Shardings]:
        axes = _chosen_axes(mesh, ins, operands)
        of_outs, of_ins = [tuple(NamedSharding(mesh, axes.spec(letters)) for letters in side) for side in (outs, ins)]
        return mesh, lambda *xs: tuple(local(axes, *xs)), of_outs, of_ins

    @jax.custom_batching.custom_vmap
    def call(*operands: Array) -> Sequence[Array]:
        whole = jax.jit(lambda *xs: tuple(local(MeshAxes(), *xs)), inline=True)
        partitioned = custom_partitioning(lambda *xs: whole(*xs))
        partitioned.def_partition(
            partition,
            infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
            sharding_rule=_sharding_rule([*ins, *outs], [*operands, *jax.eval_shape(whole, *operands)], len(ins)),
        )
        return partitioned(*operands)

    @call.def_vmap
    def _(size: int, batched: Sequence[bool], *operands: Array) -> tuple[Sequence[Array], tuple[bool, ...]]:
        letter, in_axes = chr(ord("A") + level), tuple(0 if flag else None for flag in batched)

        def mapped(axes: MeshAxes, *xs: Array) -> Sequence[Array]:
            return jax.vmap(lambda *ys: local(axes, *ys), in_axes)(*xs)

        wider = [letter * flag + letters for flag, letters in zip(batched, ins, strict=True)]
        return _by_compiler(mapped, wider, [letter + x for x in outs], level + 1)(*operands), (True,) * len(outs)

    return call


def run(
    local: Callable[..., T],
    axes: MeshAxes | None,
    interpreted: bool,
    in_dims: object,
    out_dims: object,
    *operands: object,
) -> T:
    """`local(axes, *shards)` on every shard. Without `axes`, the compiler's choice is followed."""
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes and (axes is None or context.are_all_axes_manual):
        # The caller's shard_map has split the work, and inside one the compiler does not say what it splits further.
        return local(axes or MeshAxes(), *operands)
    if axes is None and (jax.device_count() == 1 or interpreted):  # the partitioner cannot wrap the interpreter
        return local(MeshAxes(), *operands)
    leaves, structure = jax.tree.flatten(operands)
    unsplit = jax.jit(lambda *xs: local(MeshAxes(), *jax.tree.unflatten(structure, xs)), inline=True)  # traced once
    results = jax.eval_shape(unsplit, *[ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
    ins, outs = _letters(in_dims, operands), _letters(out_dims, results)

    def flat(shard: MeshAxes, *xs: Array) -> list[Array]:
        return jax.tree.leaves(unsplit(*xs) if shard.mesh is None else local(shard, *jax.tree.unflatten(structure, xs)))

    values = _by_compiler(flat, ins, outs)(*leaves) if axes is None else _on_mesh(flat, axes, ins, outs, leaves)
    # Neither way tracks which axes of a caller's shard_map the results differ along.
    return jax.tree.unflatten(jax.tree.structure(results), arrays.varying_like(list(values), leaves))


def replicated(x: T) -> T:
    """Gathers a small array whose type is sharded; such an array cannot be sliced across shards."""
    if not isinstance(x, Array) or not jax.typeof(x).sharding.mesh.explicit_axes:
        return x
    axes = MeshAxes.visible_in(x, "")
    return x if axes is None else jax.sharding.reshard(x, NamedSharding(present(axes.mesh), PartitionSpec()))
