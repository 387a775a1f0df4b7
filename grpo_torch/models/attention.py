"""A Hugging Face model's attention on a tree. Nothing else in a transformer mixes tokens.

It becomes `tree_attention` where that computes the same. Otherwise the model's own function gets gathered rows.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from grpo_jax.semantics.formulas.attention import Branch
from grpo_jax.semantics.tree.builder import Branches, Flags, Ints, offsets_of
from grpo_jax.semantics.tree.interface import Attention, attention_of
from grpo_jax.semantics.tree.schedule import Schedule, schedule_of
from grpo_torch.arrays import from_host
from grpo_torch.kernels import attention_obstacle, triton_obstacle
from grpo_torch.tree.attention import attend, autocast_dtype
from grpo_torch.tree.native import from_scores
from grpo_torch.tree.paths import Paths, Rectangle, Rectangles, over_rectangles, paths_of, uploaded

OwnAttention: TypeAlias = Callable[..., tuple[Tensor, object]]
"""Transformers' interface: `(module, query, key, value, mask, **options)` with operands of `[B, heads, L, D]`."""

_KNOWN_OPTIONS = ("scaling", "sliding_window", "position_ids", "softcap", "s_aux")
_TRIAL = Rectangle(rows=1, first=0, queries=32, keys=32)
_TRIAL_TOLERANCE = 3e-3  # above what TF32 loses


class UnfitForTreeError(Exception):
    """The model does something that the tree cannot follow. The argument says what."""


class PassTree:
    """Not a tuple or a dataclass, which wrappers would take apart. `implementation` names the model's attention."""

    def __init__(self, branches: Branches, paths: list[Ints], device: torch.device, implementation: str) -> None:
        self.branches, self.paths = branches, paths
        self.size, self.implementation = int(branches.own.sum()), implementation
        self.schedule = uploaded(schedule_of(branches, paths, self.size), device)
        self._copies: dict[torch.device, Schedule[Tensor]] = {}
        self.in_picture, self.tower_configs = np.zeros(self.size, bool), tuple[type, ...]()

    def show(self, in_picture: Flags, tower_configs: tuple[type, ...]) -> None:
        """A vision tower, which has one of these configs, builds masks of its own."""
        self.in_picture, self.tower_configs = in_picture, tower_configs

    @functools.cached_property
    def pictures(self) -> tuple[Tensor, Rectangles]:
        """The pictures' tokens, and each run of those as queries, with its row's keys up to its end."""
        bounds, device = offsets_of(self.branches.own), self.schedule.ends.device
        edges = np.union1d(bounds, np.flatnonzero(np.diff(self.in_picture)) + 1)
        starts, stops = (x[self.in_picture[edges[:-1]]] for x in (edges[:-1], edges[1:]))
        owners = np.searchsorted(bounds, starts, "right") - 1
        places = self.branches.shared[owners] + starts - bounds[owners], offsets_of(self.branches.lengths)[owners]
        runs = Paths(np.stack(Branch(starts, stops, *places), 1), np.concatenate(self.paths), device)
        return from_host(np.flatnonzero(self.in_picture), device), runs.rectangles(self.implementation)

    @classmethod
    def without_forks(cls, rows: int, width: int, device: torch.device, implementation: str) -> "PassTree":
        branches = Branches(np.arange(rows), np.zeros(rows, np.int64), np.full(rows, width))
        return cls(branches, branches.paths(), device, implementation)

    @property
    def has_gathered_keys(self) -> bool:
        """In any layer so far, as all attention but the kernels' does."""
        return any(paths_of(schedule).were_gathered for schedule in (self.schedule, *self._copies.values()))

    def schedule_on(self, device: torch.device) -> Schedule[Tensor]:
        """A model's layers may lie on several devices."""
        if device == self.schedule.ends.device:
            return self.schedule
        if device not in self._copies:
            self._copies[device] = Schedule(*(x.to(device) for x in self.schedule))
        return self._copies[device]


class TreeMask:
    """What the model gets in place of a causal mask, and hands on to its attention function.

    It travels among a layer's arguments, so a checkpointed layer still has it when it is computed again. It is no
    tensor, so a model that would do anything else with its mask fails, and is given the padded layout.
    """

    def __init__(
        self, tree: PassTree, window: int | None, of_rows: Callable[[Rectangle], object], standard: bool
    ) -> None:
        self.tree, self.window = tree, window
        self.of_rows = of_rows  # the model's own mask
        self.standard = standard  # it is causal, and the functions that make and take it are transformers' own
        self.of_pictures: list[object] = []  # the model's own for the tree's `pictures`, if their tokens see each other

    def __getitem__(self, index: object) -> "TreeMask":
        """A model that can drop its leading queries slices its mask even when it keeps them all."""
        parts = index if isinstance(index, tuple) else (index,)
        if any(part is not ... and part not in (slice(None), slice(0, None)) for part in parts):
            raise UnfitForTreeError("it takes a part of its attention mask")
        return self


class _Layer(NamedTuple):
    """A call of the model's attention function, but for its operands."""

    own: OwnAttention
    module: nn.Module
    mask: TreeMask
    options: dict[str, Any]

    def on_rows(self, shape: Rectangle, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.under(self.mask.of_rows(shape), shape, query, key, value)

    def under(self, mask: object, shape: Rectangle, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        options = self.options
        if options.get("position_ids") is not None:
            positions = torch.arange(shape.first, shape.first + shape.queries, device=query.device)
            options = {**options, "position_ids": positions.expand(shape.rows, -1)}
        mask = mask.to(query.device) if isinstance(mask, Tensor) else mask
        return self.own(self.module, query, key, value, mask, **options)[0]

    @property
    def is_known(self) -> bool:
        """Whether it has no bias, dropout or other option that `tree_attention` lacks."""
        extra = [x for name, x in self.options.items() if name not in _KNOWN_OPTIONS and isinstance(x, Tensor | float)]
        same_window = self.options.get("sliding_window", self.mask.window) == self.mask.window
        return self.mask.standard and same_window and all(isinstance(x, float) and x == 0 for x in extra)

    @property
    def is_plain(self) -> bool:
        """A model's eager function is its own, and others may ignore a cap or sinks."""
        has_more = self.options.get("softcap") is not None or self.options.get("s_aux") is not None
        return self.is_known and not has_more and self.mask.tree.implementation != "eager"

    def attention(self, width: int, capped: bool = False) -> Attention:
        softcap = self.options["softcap"] if capped else None
        return attention_of(width, self.options.get("scaling"), self.mask.window, softcap)


_TRIED = weakref.WeakKeyDictionary[nn.Module, dict[object, tuple[bool, bool] | None]]()


@torch.no_grad()
def _tried(layer: _Layer, operands: tuple[Tensor, ...]) -> tuple[bool, bool] | None:
    """Whether the function applies its cap, and its sinks, on made-up operands. None if it computes something else."""
    options, device, generator = layer.options, operands[0].device, torch.Generator().manual_seed(0)
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    drawn = [torch.randn(1, x.shape[1], _TRIAL.keys, x.shape[2], generator=generator, device="cpu") for x in operands]
    attention = layer.attention(width := operands[0].shape[2])
    sizes = torch.logspace(-1, np.log10(softcap or 4.0), _TRIAL.keys, device="cpu")  # sinks show in small scores
    drawn[0] *= sizes[:, None] / (attention.scale * width**0.5)
    query, key, value = (x.bfloat16().to(device, torch.float32) for x in drawn)
    with torch.autocast(device.type, enabled=False):
        found, errors = layer.on_rows(_TRIAL, query, key, value).transpose(1, 2), {}
        for capped, sunk in itertools.product(*([False] if x is None else [True, False] for x in (softcap, sinks))):
            wanted = from_scores(
                layer.attention(width, capped), 0, query, key, value, *[options["s_aux"]] if sunk else ()
            )
            errors[capped, sunk] = float((found - wanted).norm() / wanted.norm()) if found.shape == wanted.shape else 1
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < _TRIAL_TOLERANCE else None


def _applied(layer: _Layer, operands: tuple[Tensor, ...]) -> tuple[bool, bool] | None:
    """As `_tried`, once for each layer. FlashAttention cannot be tried in float32, and is known to apply a cap."""
    options, sinks = layer.options, layer.options.get("s_aux")
    if not layer.is_known or not getattr(layer.own, "__module__", "").startswith("transformers."):
        return None
    if layer.mask.tree.implementation not in ("eager", "sdpa"):
        return (True, False) if sinks is None else None
    if sinks is not None and sinks.shape != operands[0].shape[1:2]:
        return None
    key = layer.own, options.get("scaling"), options.get("softcap"), layer.mask.window, sinks is None
    if key not in (tried := _TRIED.setdefault(layer.module, {})):
        tried[key] = _tried(layer, operands)
    return tried[key]


def _as_tree_attention(layer: _Layer, operands: tuple[Tensor, ...], capped: bool = False, sunk: bool = False) -> Tensor:
    query, key, value = (x.to(autocast_dtype(operands[0])) for x in operands)
    schedule, sinks = layer.mask.tree.schedule_on(query.device), layer.options["s_aux"] if sunk else None
    return attend(query, key, value, sinks, schedule, layer.attention(query.shape[2], capped))


@torch.compiler.disable
def _as_the_function_does(layer: _Layer, operands: tuple[Tensor, ...]) -> Tensor:
    if (applied := _applied(layer, operands)) is not None:
        return _as_tree_attention(layer, operands, *applied)
    tree = layer.mask.tree
    return over_rectangles(layer.on_rows, paths_of(tree.schedule).rectangles(tree.implementation), *operands)


@torch.compiler.disable
def _with_pictures_seeing_ahead(layer: _Layer, operands: tuple[Tensor, ...], causal: Tensor) -> Tensor:
    (tokens, rectangles), masks = layer.mask.tree.pictures, iter(layer.mask.of_pictures)
    outputs = over_rectangles(lambda *given: layer.under(next(masks), *given), rectangles, *operands)
    return causal.index_copy(0, tokens.to(causal.device), outputs.to(causal.dtype))


def attend_on_tree(
    own: OwnAttention, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, **options: object
) -> tuple[Tensor, None]:
    """`own` is the attention function that the model would have called."""
    if any(x.ndim != 4 or x.shape[0] != 1 or x.shape[2] != mask.tree.size for x in (query, key, value)):
        raise UnfitForTreeError("its attention covers more than the input's tokens")
    layer, operands = (
        _Layer(own, module, mask, options),
        tuple(x.squeeze(0).transpose(0, 1) for x in (query, key, value)),
    )
    output = (_as_tree_attention if layer.is_plain else _as_the_function_does)(layer, operands)
    return (_with_pictures_seeing_ahead(layer, operands, output) if mask.of_pictures else output).unsqueeze(0), None


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and triton_obstacle(device) is None


def attend_on_rows(
    own: OwnAttention, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, **options: object
) -> tuple[Tensor, None] | None:
    """Rows that are padded on the right, as a tree without forks. None if the kernels cannot take them."""
    layer, operands = _Layer(own, module, mask, options), (query, key, value)
    fits = all(x.ndim == 4 and x.shape[0] * x.shape[2] == mask.tree.size for x in operands)
    if (
        not fits
        or not layer.is_plain
        or attention_obstacle(autocast_dtype(query), max(query.shape[3], value.shape[3]) > 256)
    ):
        return None
    output = _as_tree_attention(layer, tuple(x.transpose(1, 2).flatten(0, 1) for x in operands))
    return output.unflatten(0, (len(query), -1)), None
