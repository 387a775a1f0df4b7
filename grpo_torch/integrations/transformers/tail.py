"""A model's tail, which is whatever it does to the logits after its output layer, learnt from known values."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

_LONGEST_TAIL = 32  # in autograd nodes, those of the wrappers included


class Tail(NamedTuple):
    """softcap·tanh(logit_scale·x / softcap), on the first `vocab_size` columns."""

    logit_scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None

    def __call__(self, x: Tensor) -> Tensor:
        scaled = self.logit_scale * x
        return scaled if self.softcap is None else self.softcap * torch.tanh(scaled / self.softcap)


@functools.lru_cache(maxsize=4)
def known_logits(columns: int, device: torch.device, float16: bool) -> Tensor:
    """A few rows of logits of every size. Rounding them to 16 bits, as FSDP may, changes none.

    They differ between sequences, positions and columns, so a tail that treats any of these apart is seen.
    """
    shape, generator = (2, max(3, 4096 // columns), columns), torch.Generator().manual_seed(0)
    exponents = torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(
        -8, 13 if float16 else 20, generator=generator
    )
    exponents[0, 0] = exponents[0, 0] % 4 - 4  # a bias on one column shows only beside a small value
    signs = 2 * torch.randint(2, shape, generator=generator, device="cpu") - 1
    return (signs * exponents.exp2()).bfloat16().float().to(device)


def fit(known: Tensor, response: Tensor) -> Tail | None:
    """The tail that turns `known` into `response`, or None if it is not one that the kernels can apply."""
    if response.shape[:-1] != known.shape[:-1] or not 0 < response.shape[-1] <= known.shape[-1]:
        return None
    columns = response.shape[-1]
    x, y = known[..., :columns].cpu().double(), response.cpu().double()
    rounded = any(torch.equal(y, y.to(dtype).double()) for dtype in (torch.bfloat16, torch.float16))
    tolerance = 2**-6 if rounded else 2**-19
    cap = y.abs().max().item()  # the largest known values saturate a cap
    unsaturated = y.abs() < cap / 2
    # Means, so that the errors of a tail that rounds to 16 bits cancel.
    scale, capped_scale = (y / x).mean().item(), (cap * torch.atanh(y / cap) / x)[unsaturated].mean().item()
    for tail in (Tail(scale), Tail(capped_scale, cap)):
        if 0 < tail.logit_scale < torch.inf and torch.allclose(y, tail(x), rtol=tolerance, atol=tolerance / 256):
            return tail._replace(vocab_size=None if columns == known.shape[-1] else columns)
    return None


def has_one_source(node: Node, source: Node | None, depth: int = _LONGEST_TAIL) -> bool:
    """Whether the gradient that enters `node` goes to `source` alone. Values do not show a scale that is trained."""
    if node is source:
        return True
    parents = [parent for parent, _ in node.next_functions if parent is not None]
    if not depth or not parents or not all(parent.next_functions for parent in parents):
        return False
    # DDP and torch.compile pass all of a model's outputs through one such node.
    combine = any if isinstance(node, BackwardCFunction) else all
    return combine(has_one_source(parent, source, depth - 1) for parent in parents)
