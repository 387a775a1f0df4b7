"""The records that describe a measurement in either framework."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

MIB = 2**20
OURS = "ours"
SUITES = ("loss", "rollouts", "options", "single_pass", "shards", "linear", "head_shards", "head_options", "supports")

UNITS = ("copy", "matmuls")

Spread: TypeAlias = Literal["even", "skewed", "one id in all"]
"""How ids are shared among the supports."""


class Shape(NamedTuple):
    prompts: int = 4
    samples: int = 8
    tokens: int = 256
    vocab: int = 151936
    dtype: str = "bfloat16"
    hidden: int = 0  # above 0, the inputs are hidden states and a head

    @property
    def sequences(self) -> int:
        return self.prompts * self.samples

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens

    @property
    def mib(self) -> float:
        """The size of the logits, or of the hidden states, and so of their gradient."""
        return self.rows * (self.hidden or self.vocab) * (4 if self.dtype == "float32" else 2) / MIB

    @property
    def title(self) -> str:
        head = f" H={self.hidden}" if self.hidden else ""
        return f"B={self.sequences} T={self.tokens} V={self.vocab}{head} {self.dtype}"

    def small(self) -> "Shape":
        """A size for a CPU. An odd vocabulary stays odd, and an even one still cuts into 16 tiles."""
        vocab = max(self.vocab // 2048, 1) * 16 + self.vocab % 2
        hidden = self.hidden // 64
        return Shape(
            max(self.prompts // 4, 1),
            min(self.samples, 4),
            max(self.tokens // 32, 4),
            vocab,
            self.dtype,
            hidden,
        )


class Call(NamedTuple):
    """Everything that decides which code runs."""

    method: str = OURS
    backward: bool = True
    ref_logits: bool = False  # else the reference comes as log-probabilities
    ratio_kl: bool = False
    spare_row: bool = False  # the logits have T + 1 rows, as a model returns them
    packed: bool = False
    temperature: float = 1.0
    entropy_coef: float = 0.0
    single_pass: bool = False
    inplace: bool = False
    int64_mask: bool = False  # as tokenizers and trainers make it
    tp: int = 1
    num_vocab_tiles: int | None = None  # of a sharded head
    float32_logits: bool = False
    chunk_tokens: int | None = None
    frozen: bool = False  # the head gets no gradient
    half_idle: bool = False  # half the groups have equal rewards, and beta is 0
    token_temperatures: bool = False  # an array in place of `temperature`
    logit_scale: float = 1.0
    function_surrogate: bool = False  # the built-in clip, written out as a caller would
    support: int = 0  # the mean number of ids that a token's sampler could draw; 0 is all
    padded_support: bool = False  # they come as `[B, T, K]`, not flat with offsets

    @property
    def takes_new_lengths(self) -> bool:
        """In PyTorch. A unit needs none, a logits shard is a graph, and these peers compile for each length."""
        return not self.inplace and self.method not in (*UNITS, "shard", "compiled", "liger", "liger_head", "verl_head")


class Target(NamedTuple):
    """An upper limit on a row's `relative` time, its time over the plain call's (`over_plain`) or its `mib`.

    With `versus`, a (case, label) in the same suite, the limit is on the ratio of the two rows' times
    or on the difference of their `mib`. Meeting `or_else` instead is as good.
    """

    figure: str
    limit: float
    versus: tuple[str, str] | None = None
    or_else: "Target | None" = None

    def as_saved(self) -> dict[str, object]:
        return {**self._asdict(), "or_else": self.or_else and self.or_else.as_saved()}


class Entry(NamedTuple):
    label: str
    call: Call
    targets: tuple[Target, ...] = ()
    half_masked: bool = False
    uneven: bool = False
    spread: Spread = "even"
    beside_plain: bool = False  # its laps alternate with those of the case's row `OURS`, for a difference of a few %

    @property
    def role(self) -> str:
        if self.call.method in UNITS:
            return "unit"
        return "ours" if self.call.method in (OURS, "sliced", "token_logps", "shard", "head_shard") else "peer"


@dataclass(frozen=True)
class Case:
    """Entries that share their inputs. The units of time, a copy or the bare matmuls, come first."""

    suite: str
    shape: Shape
    entries: tuple[Entry, ...]
    name: str


@dataclass(frozen=True)
class Selection:
    suites: Sequence[str] = SUITES
    configs: Sequence[Shape] = ()
    dtypes: Sequence[str] = ("bfloat16", "float16")
    peer_dtypes: Sequence[str] = ("bfloat16",)


PEERS = {
    "eager": ("torch", "eager PyTorch"),
    "compiled": ("torch", "torch.compile"),
    "liger": ("torch", "Liger"),
    "trl": ("torch", "TRL's kernel"),
    "liger_head": ("torch", "Liger's fused head"),
    "trl_head": ("torch", "TRL's chunked head"),
    "verl_head": ("torch", "verl's fused head"),
    "plain": ("jax", "plain JAX"),
    "chunked": ("jax", "chunked plain JAX"),
}


def peer(method: str, call: Call) -> Entry:
    return Entry(PEERS[method][1], call._replace(method=method, spare_row=method == "liger"))


def with_units(suite: str, shape: Shape, entries: Sequence[Entry]) -> Case:
    of_head = Entry("one matmul", Call("matmuls", backward=False)), Entry("three matmuls", Call("matmuls"))
    return Case(suite, shape, (*(of_head if shape.hidden else [Entry("copy", Call("copy"))]), *entries), shape.title)
