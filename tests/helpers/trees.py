"""Random trees, attention on each row alone in float64, and one interface to `tree_attention` on all four backends."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from twins import BFLOAT16, DEVICE, TORCH_BACKENDS, numpy, tensor

import grpo_jax
import grpo_torch

TOLERANCES = {BFLOAT16: 1e-2, np.float16: 1.5e-3, np.float32: 1e-5}
NAMES = ("output", "query", "key", "value", "sinks")


def padded(rows, width=None):
    ids = np.zeros((len(rows), width or max(map(len, rows))), np.int64)
    for into, row in zip(ids, rows, strict=True):
        into[: len(row)] = row
    return ids


def random_rows(rng, count, longest):
    """Each row forks from an earlier one, or begins anew. Some fork a token apart, repeat a row or lie inside one."""
    rows = [[]]
    for _ in range(count):
        stem = rows[rng.integers(len(rows))]
        kept = rng.choice([len(stem), rng.integers(len(stem) + 1), max(len(stem) - 1, 0), len(stem) // 32 * 32])
        added = rng.choice([0, 1, *rng.integers(1, longest, 4)]) if kept else rng.integers(1, longest)
        rows.append([*stem[:kept], *rng.integers(1, 1 << 20, added)][:longest])
    return rows[1:]


def group(rng, prompt, completions):
    stem = list(rng.integers(1, 1 << 20, prompt))
    return [stem + list(rng.integers(1, 1 << 20, length)) for length in completions]


class Problem(NamedTuple):
    ids: np.ndarray  # 0 is padding
    size: int | None
    operands: tuple  # query, key, value and perhaps sinks
    upstream: np.ndarray
    options: dict

    @property
    def tree(self):
        return grpo_torch.token_tree(torch.tensor(self.ids), torch.tensor(self.ids > 0), size=self.size)


def problem(rng, rows, heads=(2, 1), widths=(64, 64), dtype=BFLOAT16, sinks=False, size=None, width=None, **options):
    empty = Problem(padded(rows, width), size, (), None, options)
    tokens = len(empty.tree.ids)
    shapes = (heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1]), (heads[0], widths[1])
    *operands, upstream = (rng.standard_normal((tokens, *shape), np.float32).astype(dtype) for shape in shapes)
    operands += [rng.normal(1, 2, heads[0]).astype(np.float32)] * sinks
    return empty._replace(operands=tuple(operands), upstream=upstream)


def exact(given):
    """The output and the gradients. Each token is scored in the first row that has it."""
    device = DEVICE if len(given.upstream) > 10_000 else "cpu"  # workers take turns on a GPU, which is slow
    leaves = [torch.tensor(x.astype(np.float64), device=device, requires_grad=True) for x in given.operands]
    (query, key, value, *sinks), options = leaves, given.options
    output = query.new_zeros(given.upstream.shape)
    upstream, done = torch.tensor(given.upstream.astype(np.float64), device=device), torch.zeros(len(query), dtype=bool)
    for row in given.tree.index:
        row = row[row >= 0]
        for places in (~done[row]).nonzero()[:, 0].split(1024):
            k, v = (x[row].repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
            scores = torch.einsum("qhd,khd->hqk", query[row[places]], k) * options.get("scale", k.shape[2] ** -0.5)
            if cap := options.get("softcap"):
                scores = cap * torch.tanh(scores / cap)
            distance = (places[:, None] - torch.arange(len(row))).to(device)
            scores = scores.masked_fill((distance < 0) | (distance >= (options.get("window") or len(row))), -torch.inf)
            weights = torch.cat([scores, *(x[:, None, None].expand(-1, len(places), 1) for x in sinks)], 2).softmax(2)
            attended = torch.einsum("hqk,khd->qhd", weights[..., : len(row)], v)
            attended.backward(upstream[row[places]])
            output[row[places]] = attended.detach()
        done[row] = True
    return [numpy(output), *(numpy(x.grad) for x in leaves)]


@jax.jit(static_argnames=("backend", "options", "gradient"))
def _in_jax(tree, operands, upstream, backend, options, gradient):
    def attend(query, key, value, sinks=None):
        return grpo_jax.tree_attention(query, key, value, tree, sinks=sinks, backend=backend, **dict(options))

    if not gradient:
        return [attend(*operands)]
    output, pull_back = jax.vjp(attend, *operands)
    return [output, *pull_back(upstream)]


def attended(backend, given, gradient=True):
    """What `exact` gives, by a backend."""
    if backend not in TORCH_BACKENDS:
        tree, options = grpo_jax.token_tree(given.ids, given.ids > 0, size=given.size), tuple(given.options.items())
        operands, upstream = jax.tree.map(jnp.asarray, (given.operands, given.upstream))
        return [*map(numpy, _in_jax(tree, operands, upstream, backend, options, gradient))]
    tree = grpo_torch.token_tree(tensor(given.ids), tensor(given.ids > 0), size=given.size)
    query, key, value, *sinks = leaves = [tensor(x).requires_grad_(gradient) for x in given.operands]
    output = grpo_torch.tree_attention(
        query, key, value, tree, sinks=sinks[0] if sinks else None, backend=backend, **given.options
    )
    return [*map(numpy, (output, *(torch.autograd.grad(output, leaves, tensor(given.upstream)) if gradient else ())))]


def errors(found, wanted):
    """For each array, the worst token's error, over its own size and the mean size. A fault at one seam then shows."""
    worst = {}
    for name, x, y in zip(NAMES, found, wanted, strict=False):
        assert x.shape == y.shape
        x, y = (z.astype(np.float64).reshape(len(z) if z.ndim > 1 else 1, -1) for z in (x, y))
        sizes = np.linalg.norm(y, axis=1)
        worst[name] = float((np.linalg.norm(x - y, axis=1) / (sizes + sizes.mean())).max())
    return worst


def assert_exact(backend, given, wanted=None):
    found, dtype = attended(backend, given), given.upstream.dtype.type
    assert [x.dtype for x in found] == [given.upstream.dtype, *(x.dtype for x in given.operands)]
    worst = errors(found, wanted or exact(given))
    # The others rest on the rounded output, and an early token's terms nearly cancel.
    factors = {"output": 1, "value": 1, "key": 2, "query": 3, "sinks": 3}
    assert all(x < TOLERANCES[dtype] * factors[name] for name, x in worst.items()), worst
    return found
