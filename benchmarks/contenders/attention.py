"""The ways to attend on a tree. Each is made once, which compiles it, and then bound to operands."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import grpo_jax
import grpo_torch
from grpo_jax.semantics.tree.builder import build_tree, offsets_of
from grpo_torch.tree import schedule_of
from grpo_torch.tree.gather import gather
from grpo_torch.tree.paths import Rectangle, over_rectangles, paths_of
from workloads.rollouts import DEVICE, GPU


class Problem(NamedTuple):
    ids: np.ndarray  # 0 is padding
    heads: tuple[int, int]
    widths: tuple[int, int]
    window: int | None
    sinks: bool

    def tree(self) -> grpo_torch.TokenTree[Tensor]:
        return grpo_torch.token_tree(ids := torch.tensor(self.ids, device=DEVICE), ids > 0)

    def shapes(self, tokens: int) -> list[tuple[int, ...]]:
        """Of the output's gradient, the queries, keys and values, and any sinks."""
        (heads, key_heads), (width, value_width) = self.heads, self.widths
        each = (heads, value_width), (heads, width), (key_heads, width), (key_heads, value_width)
        return [*((tokens, *shape) for shape in each), *[(heads,)] * self.sinks]


class Calls(NamedTuple):
    forward: Callable[[], object]
    step: Callable[[], object]  # forward and backward
    scale: float = 1.0  # of its times
    mib: float | None = None  # what a step allocates, if PyTorch cannot measure it


Bind: TypeAlias = Callable[[list[Tensor]], Calls]


def operands(shapes: list[tuple[int, ...]]) -> list[Tensor]:
    return [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for shape in shapes]


def _in_torch(attend: Callable[..., Tensor], tensors: list[Tensor]) -> Calls:
    upstream, leaves = tensors[0], [x.detach().requires_grad_() for x in tensors[1:]]
    return Calls(partial(attend, *tensors[1:]), lambda: torch.autograd.grad(attend(*leaves), leaves, upstream))


def cudnn(problem: Problem) -> Bind:
    """The unit: equal causal rows with the tree's tokens and scores, and no window or sinks."""
    seen = (problem.tree().positions + 1).clamp(max=problem.window or 1 << 30)
    length = max(round(2 * seen.float().mean().item() / 128), 1) * 128
    rows = max(round(len(seen) / length), 1)

    def attend(*operands: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if GPU else SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)

    def bind(_: object) -> Calls:
        tensors = [x.unflatten(0, (rows, -1)).transpose(1, 2) for x in operands(problem.shapes(rows * length)[:4])]
        return _in_torch(attend, tensors)._replace(scale=seen.sum().item() / (rows * length * (length + 1) / 2))

    bind(None).step()
    return bind


def _ours_in_torch(backend: str, problem: Problem) -> Bind:
    def attend(
        tree: grpo_torch.TokenTree[Tensor], query: Tensor, key: Tensor, value: Tensor, sinks: Any = None
    ) -> Tensor:
        return grpo_torch.tree_attention(query, key, value, tree, window=problem.window, sinks=sinks, backend=backend)

    small = problem._replace(ids=np.ones((1, 2), int))
    _in_torch(partial(attend, small.tree()), operands(small.shapes(2))).step()
    return partial(_in_torch, partial(attend, problem.tree()))


def _ours_in_jax(backend: str, problem: Problem) -> Bind:
    def attend(
        tree: grpo_jax.TokenTree[jax.Array], query: jax.Array, key: jax.Array, value: jax.Array, sinks: Any = None
    ) -> jax.Array:
        return grpo_jax.tree_attention(query, key, value, tree, window=problem.window, sinks=sinks, backend=backend)

    def step(tree: grpo_jax.TokenTree[jax.Array], upstream: jax.Array, *leaves: jax.Array) -> object:
        output, pull_back = jax.vjp(partial(attend, tree), *leaves)
        return output, pull_back(upstream)

    tree = grpo_jax.token_tree(problem.ids, problem.ids > 0)
    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in problem.shapes(len(tree.ids))]
    forward, both = jax.jit(attend).lower(tree, *shapes[1:]).compile(), jax.jit(step).lower(tree, *shapes).compile()
    mib = (both.memory_analysis().temp_size_in_bytes + both.memory_analysis().output_size_in_bytes) / 2**20

    def bind(tensors: list[Tensor]) -> Calls:
        arrays = [*map(jax.dlpack.from_dlpack, tensors)]
        return Calls(partial(forward, tree, *arrays[1:]), partial(both, tree, *arrays), mib=mib)

    return bind


def flash_on_copies(problem: Problem) -> Bind | None:
    """PyTorch's FlashAttention 2, with each branch as queries and a copy of its row as keys."""
    if problem.sinks or not GPU:
        return None
    tree, (width, value_width) = build_tree([row[row > 0] for row in problem.ids]), problem.widths
    sizes, index = (tree.branches.own, tree.branches.lengths), torch.tensor(np.concatenate(tree.paths), device=DEVICE)
    bounds = *(torch.tensor(offsets_of(x), dtype=torch.int32, device=DEVICE) for x in sizes), *map(int, map(max, sizes))
    window = (problem.window or 0) - 1, 0

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        value = value if width == value_width else torch.nn.functional.pad(value, (0, width - value_width))
        return varlen_attn(query, *gather(index, key, value), *bounds, window_size=window)[..., :value_width]

    return partial(_in_torch, attend)


def eager_on_copies(problem: Problem) -> Bind | None:
    """What a model with sinks has: scores in memory, here on rectangles of rows."""
    if not problem.sinks:
        return None
    rectangles, group = paths_of(schedule_of(problem.tree())).rectangles("eager"), problem.heads[0] // problem.heads[1]

    def on_rows(sinks: Tensor, shape: Rectangle, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        distance = (
            torch.arange(shape.queries, device=DEVICE)[:, None] + shape.first - torch.arange(shape.keys, device=DEVICE)
        )
        mask = torch.where((distance >= 0) & (distance < (problem.window or shape.keys)), 0, -1e30).to(query.dtype)
        scores = query @ key.repeat_interleave(group, 1).mT * query.shape[3] ** -0.5 + mask
        weights = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3).softmax(3)[..., :-1]
        return (weights @ value.repeat_interleave(group, 1)).transpose(1, 2)

    return partial(_in_torch, lambda *given: over_rectangles(partial(on_rows, given[3]), rectangles, *given[:3]))


def flex(problem: Problem) -> Bind | None:
    if problem.sinks or problem.window or not GPU:
        return None
    ends, compiled = problem.tree().ends.int(), torch.compile(flex_attention, dynamic=True)
    mask = torch.compile(create_block_mask)(
        lambda b, h, i, j: (j <= i) & (i < ends[j]), None, None, len(ends), len(ends)
    )

    def attend(*operands: Tensor) -> Tensor:
        return compiled(*(x.transpose(0, 1)[None] for x in operands), block_mask=mask, enable_gqa=True)[0].transpose(
            0, 1
        )

    warm = _in_torch(attend, operands(problem.shapes(len(ends))))
    warm.forward(), warm.step()
    return partial(_in_torch, attend)


CONTENDERS: dict[str, Callable[[Problem], Bind | None]] = {
    **{backend: partial(_ours_in_torch, backend) for backend in ("triton", "native")},
    **{backend: partial(_ours_in_jax, backend) for backend in ("pallas", "xla")},
    "flash": flash_on_copies,
    "eager": eager_on_copies,
    "flex": flex,
}
