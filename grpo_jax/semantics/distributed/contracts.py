"""How a batch is laid out over ranks, and what every rank has promised to compute."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from math import lcm
from typing import Literal, TypeAlias, get_args

import numpy as np

from grpo_jax.semantics.arguments.options import Objective
from grpo_jax.semantics.arguments.validators import LossContractError, nearest

Bounds: TypeAlias = tuple[tuple[int, int], ...]
Determinism: TypeAlias = Literal["cross_degree", "run_to_run"]
DETERMINISM = get_args(Determinism)


def count(name: str, value: object, minimum: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)) or value < minimum:
        raise LossContractError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def bounds_of(sizes: Sequence[int]) -> Bounds:
    return tuple(pairwise(accumulate(sizes, initial=0)))


def _partition(name: str, value: Bounds) -> Bounds:
    try:
        pairs = [(start, end) for start, end in value]
    except (TypeError, ValueError):
        pairs = []
    bounds = tuple((count(name, start), count(name, end)) for start, end in pairs)
    sizes = [end - start for start, end in bounds]
    if not bounds or min(sizes) < 0 or bounds != bounds_of(sizes):
        raise LossContractError(
            f"{name} must be contiguous (start, end) pairs in rank order, from 0, with no gap or overlap; "
            f"got {value!r}."
        )
    return bounds


def _rank(name: str, value: object, degree: int) -> int:
    if (rank := count(name, value)) >= degree:
        raise LossContractError(f"{name} must be below the number of shards, {degree}, got {value}.")
    return rank


def _require(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise LossContractError(f"{name} must be a {kind.__name__}, got {type(value).__name__}.")


def _check_determinism(value: str) -> None:
    if value not in DETERMINISM:
        raise LossContractError(f"Unknown determinism {value!r}. {nearest(value, DETERMINISM)}")


def _set(record: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(record, name, value)


def refuse_singletons(boundaries: Sequence[int]) -> None:
    for start, end in pairwise(boundaries):
        if end - start == 1:
            raise LossContractError(
                f"group_boundaries leave sequence {start} in a singleton group, whose population std is 0 and "
                "whose advantage means nothing. Give every group at least 2 sequences."
            )


def digest(identity: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class ShardingSpec:
    """The padded vocabulary, cut into `num_vocab_tiles` equal tiles, and each rank's run of whole tiles."""

    vocab_size: int
    vocab_shard_bounds: Bounds
    tp_rank: int = 0
    num_vocab_tiles: int = 16

    def __post_init__(self) -> None:
        bounds = _partition("vocab_shard_bounds", self.vocab_shard_bounds)
        _set(
            self,
            vocab_size=count("vocab_size", self.vocab_size, 1),
            vocab_shard_bounds=bounds,
            tp_rank=_rank("tp_rank", self.tp_rank, len(bounds)),
            num_vocab_tiles=count("num_vocab_tiles", self.num_vocab_tiles, 1),
        )
        padded, tiles, degree = self.padded_vocab_size, self.num_vocab_tiles, len(bounds)
        if self.vocab_size > padded:
            raise LossContractError(f"vocab_size={self.vocab_size} exceeds the {padded} columns of all shards.")
        if padded % tiles or any(end == start or end % (padded // tiles) for start, end in bounds):
            fitting = lcm(tiles, degree)
            padding = -(-padded // fitting) * fitting
            raise LossContractError(
                f"vocab_shard_bounds {bounds} do not give each rank whole tiles of the {padded} columns cut into "
                f"num_vocab_tiles={tiles}. A vocabulary padded to {padding} fits, with num_vocab_tiles={fitting}, "
                f"shards of a multiple of {padding // fitting} columns and vocab_size={self.vocab_size}."
            )

    @property
    def padded_vocab_size(self) -> int:
        return self.vocab_shard_bounds[-1][1]

    @property
    def tp_world_size(self) -> int:
        return len(self.vocab_shard_bounds)

    @property
    def tiles_by_rank(self) -> tuple[int, ...]:
        width = self.padded_vocab_size // self.num_vocab_tiles
        return tuple((end - start) // width for start, end in self.vocab_shard_bounds)

    def identity(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("vocab_size", "vocab_shard_bounds", "num_vocab_tiles")}


@dataclasses.dataclass(frozen=True)
class LogprobContract:
    """The log-probabilities of this DP rank's `num_tokens` token slots."""

    sharding: ShardingSpec
    num_tokens: int
    determinism: Determinism = "cross_degree"

    def __post_init__(self) -> None:
        _require("sharding", self.sharding, ShardingSpec)
        _set(self, num_tokens=count("num_tokens", self.num_tokens))
        _check_determinism(self.determinism)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRPOLossContract:
    """One rank's view of a loss over a global batch. Each DP rank owns whole sequences."""

    logprob: LogprobContract
    sequence_shard_bounds: Bounds
    padded_seq_len: int
    group_boundaries: tuple[int, ...]
    dp_rank: int = 0
    cp_rank: int = 0
    cp_world_size: int = 1
    objective: Objective = dataclasses.field(default_factory=Objective)
    determinism: Determinism = "cross_degree"

    def __post_init__(self) -> None:
        _require("logprob", self.logprob, LogprobContract)
        _require("objective", self.objective, Objective)
        if self.cp_world_size != 1 or self.cp_rank != 0:
            raise LossContractError(
                f"cp_world_size must be 1 and cp_rank 0, got {self.cp_world_size} and {self.cp_rank}. A sequence's "
                "sum is never split: gather context-parallel shards before the loss."
            )
        bounds = _partition("sequence_shard_bounds", self.sequence_shard_bounds)
        _set(
            self,
            sequence_shard_bounds=bounds,
            dp_rank=_rank("dp_rank", self.dp_rank, len(bounds)),
            padded_seq_len=count("padded_seq_len", self.padded_seq_len, 1),
            group_boundaries=tuple(count("group_boundaries", x) for x in np.ravel(self.group_boundaries).tolist()),
        )
        groups = self.group_boundaries
        if groups[:1] != (0,) or groups[-1] != self.num_sequences or any(a >= b for a, b in pairwise(groups)):
            raise LossContractError(
                f"group_boundaries must rise strictly from 0 to the {self.num_sequences} sequences that "
                f"sequence_shard_bounds cover, got {groups}."
            )
        refuse_singletons(groups)
        start, end = bounds[self.dp_rank]
        if self.logprob.num_tokens != (end - start) * self.padded_seq_len:
            raise LossContractError(
                f"logprob.num_tokens must be {(end - start) * self.padded_seq_len}: this rank owns {end - start} "
                f"sequences of padded_seq_len={self.padded_seq_len}. Got {self.logprob.num_tokens}."
            )
        _check_determinism(self.determinism)
        if self.determinism != self.logprob.determinism:
            raise LossContractError(
                f"determinism is {self.determinism!r} but logprob.determinism is {self.logprob.determinism!r}. "
                "Give both the same scope."
            )
        if self.objective.vocab_size not in (None, self.logprob.sharding.vocab_size):
            raise LossContractError(
                f"objective.vocab_size={self.objective.vocab_size} differs from the sharding's "
                f"{self.logprob.sharding.vocab_size}. Leave it out."
            )

    @property
    def num_sequences(self) -> int:
        return self.sequence_shard_bounds[-1][1]

    @property
    def dp_world_size(self) -> int:
        return len(self.sequence_shard_bounds)

    def identity(self) -> dict[str, object]:
        """Everything but this rank's own position."""
        shared = ("sequence_shard_bounds", "padded_seq_len", "group_boundaries", "determinism")
        return {
            **self.objective.identity(),
            **self.logprob.sharding.identity(),
            **{name: getattr(self, name) for name in shared},
        }

    @property
    def fingerprint(self) -> str:
        """Equal on all ranks of one loss, and in every process."""
        return digest(self.identity())
