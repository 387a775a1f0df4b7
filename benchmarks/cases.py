"""What is measured, for both frameworks, and the targets on an H100."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

MIB = 2**20
OURS = "ours"
SUITES = ("loss", "rollouts", "options", "single_pass", "shards", "linear")

# In copies of the logits: forward, and forward with backward.
LOSS_TARGETS = {32768: (1.10, 2.20), 50257: (1.20, 2.30), 131072: (1.04, 2.06), 151936: (1.04, 2.06)}
# A step may take this many copies, with two passes and with one, or else this share of TRL's time.
ROLLOUT_TARGETS, ROLLOUT_SHARE_OF_TRL = (1.6, 1.25), 0.65
SINGLE_PASS_TARGETS = {32768: 1.35, 131072: 1.20, 151936: 1.20}
SINGLE_PASS_VOCABULARIES = (4096, 32768, 50257, 128256, 131072, 151936, 262144)
SHARD_TARGETS = {1: 2.2, 8: 2.5}
UNITS = ("copy", "matmuls")
# A head's time over that of the bare matmuls, and a step's MiB, at each of these hidden sizes.
HIDDEN_SIZES = (1536, 4096)
HEAD_TARGETS = {
    "scoring": (1.08, 1.04),
    OURS: (1.18, 1.08),
    "float32 logits": (1.20, 1.10),
    "half the advantages 0": (0.82, 0.76),
    "through linear_token_logps": (1.52, 1.42),
    "the same, frozen head": (0.80, 0.75),
}
HEAD_STEP_MIB, HEAD_SCORING_MIB = (1736, 4202), 200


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
    float32_logits: bool = False
    chunk_tokens: int | None = None
    frozen: bool = False  # the head gets no gradient
    half_idle: bool = False  # half the groups have equal rewards, and beta is 0

    @property
    def takes_new_lengths(self) -> bool:
        """In PyTorch. A unit needs none, a shard runs as a graph, and these peers compile for each length."""
        return not self.inplace and self.method not in (*UNITS, "shard", "compiled", "liger", "liger_head", "verl_head")


class Target(NamedTuple):
    """An upper limit on a row's `relative` time or its `mib`.

    With `versus`, a (case, label) in the same suite, the limit is on the ratio of the two rows' `ms`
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

    @property
    def role(self) -> str:
        if self.call.method in UNITS:
            return "unit"
        return "ours" if self.call.method in (OURS, "sliced", "token_logps", "shard") else "peer"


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


def _peer(method: str, call: Call) -> Entry:
    return Entry(PEERS[method][1], call._replace(method=method, spare_row=method == "liger"))


def _case(suite: str, shape: Shape, entries: Sequence[Entry]) -> Case:
    of_head = Entry("one matmul", Call("matmuls", backward=False)), Entry("three matmuls", Call("matmuls"))
    return Case(suite, shape, (*(of_head if shape.hidden else [Entry("copy", Call("copy"))]), *entries), shape.title)


def _has_targets(shape: Shape) -> bool:
    return shape[:3] == Shape()[:3] and shape.dtype != "float32"


def _shapes(selection: Selection, vocabularies: Sequence[int], dtypes: Sequence[str]) -> list[Shape]:
    configs = selection.configs or [Shape(vocab=vocab) for vocab in vocabularies]
    return [config._replace(dtype=dtype) for dtype in dtypes for config in configs]


def _loss(selection: Selection) -> Iterator[Case]:
    step = Call(ref_logits=True)
    forward = step._replace(backward=False)
    shapes = _shapes(selection, list(LOSS_TARGETS), selection.dtypes)
    for shape in shapes:
        entries = [
            Entry(OURS, forward, (Target("mib", 2),)),
            Entry(OURS, step, (Target("mib", shape.mib + 2),)),
            Entry("ours, half masked", forward, (Target("ms", 0.6, (shape.title, OURS)),), half_masked=True),
            Entry("ours, in place", step._replace(inplace=True), (Target("mib", 2),)),
        ]
        if _has_targets(shape) and shape.vocab in LOSS_TARGETS:
            for i, limit in enumerate(LOSS_TARGETS[shape.vocab]):
                entries[i] = entries[i]._replace(targets=(Target("relative", limit), *entries[i].targets))
        else:
            entries = [entry._replace(targets=()) for entry in entries]
        methods = ("eager", "compiled", "liger", "trl", "plain")
        entries += [_peer(method, call) for method in methods for call in (forward, step)]
        entries.append(_peer("liger", step._replace(inplace=True))._replace(label="Liger, in place"))
        yield _case("loss", shape, entries)
    smallest = min(shapes, key=lambda shape: shape.mib)
    if smallest.mib <= 1024:
        tenfold = (Target("ms", 10, (smallest.title, OURS)),)
        entries = [Entry(OURS, call, tenfold) for call in (forward, step)]
        yield _case("loss", smallest._replace(prompts=10 * smallest.prompts), entries)


def _rollouts(selection: Selection) -> Iterator[Case]:
    """Micro-batches small enough for the host's time to show."""
    step = Call(int64_mask=True)
    for config in selection.configs or [Shape(prompts=1, tokens=400), Shape(), Shape(vocab=32768)]:
        shape, trl = config._replace(dtype=selection.dtypes[0]), _peer("trl", step)
        beside_trl = Target("ms", ROLLOUT_SHARE_OF_TRL, (shape.title, trl.label))
        two, one = (
            () if selection.configs else (Target("relative", limit, or_else=beside_trl),) for limit in ROLLOUT_TARGETS
        )
        entries = [
            Entry(OURS, step, two),
            Entry("single_pass", step._replace(single_pass=True), one),
            trl,
            Entry("packed", step._replace(packed=True)),
            Entry("token_logps, eager objective", step._replace(method="token_logps")),
            _peer("liger", step),
        ]
        yield _case("rollouts", shape, entries)


def _options(selection: Selection) -> Iterator[Case]:
    shape = Shape(dtype=selection.dtypes[0])
    within = (Target("ms", 1.05, (shape.title, OURS)),)
    entries = [
        Entry(OURS, Call(), (Target("relative", 1.56),)),
        Entry("temperature, entropy", Call(temperature=0.7, entropy_coef=0.01), within),
        Entry("packed", Call(packed=True), within),
        Entry("logits_offset", Call(spare_row=True), within),
        Entry("logits[:, :-1]", Call("sliced", spare_row=True)),
        _peer("liger", Call()),
    ]
    yield _case("options", shape, entries)
    # 36,864 tokens: one sequence of 32,768 and 31 that share the rest, beside as many tokens unpacked.
    shape = shape._replace(tokens=1152)
    within = (Target("ms", 1.05, (shape.title, OURS)),)
    yield _case(
        "options",
        shape,
        [Entry(OURS, Call()), Entry("packed, uneven", Call(packed=True), within, uneven=True)],
    )


def _single_pass(selection: Selection) -> Iterator[Case]:
    for shape in _shapes(selection, SINGLE_PASS_VOCABULARIES, selection.dtypes[:1]):
        # Never slower. Where the hint is declined both rows run the same kernels, so 2% is left for noise.
        targets: tuple[Target, ...] = (Target("ms", 1.02, (shape.title, "two passes")),)
        if _has_targets(shape) and shape.vocab in SINGLE_PASS_TARGETS:
            targets = (Target("relative", SINGLE_PASS_TARGETS[shape.vocab]), *targets)
        entries = [Entry("two passes", Call()), Entry("single_pass", Call(single_pass=True), targets)]
        yield _case("single_pass", shape, entries)


def _shards(selection: Selection) -> Iterator[Case]:
    for tp, limit in SHARD_TARGETS.items():
        shape = Shape(vocab=Shape().vocab // tp, dtype=selection.dtypes[0])
        entry = Entry(f"one rank of TP={tp}", Call("shard", ref_logits=True, tp=tp), (Target("relative", limit),))
        yield _case("shards", shape, [entry])


def _linear(selection: Selection) -> Iterator[Case]:
    calls = {
        "scoring": Call("token_logps", backward=False),
        OURS: Call(),
        "float32 logits": Call(float32_logits=True),
        "half the advantages 0": Call(half_idle=True),
        "through linear_token_logps": Call("token_logps"),
        "the same, frozen head": Call("token_logps", frozen=True),
    }
    larger_chunks = Entry("chunk_tokens=4096", Call(chunk_tokens=4096))
    shapes = [Shape(tokens=512, dtype=selection.dtypes[0], hidden=hidden) for hidden in HIDDEN_SIZES]
    for i, shape in enumerate(shapes):
        entries = [
            Entry(label, call, (Target("relative", HEAD_TARGETS[label][i]), Target("mib", mib)))
            for label, call in calls.items()
            for mib in [HEAD_STEP_MIB[i] if call.backward else HEAD_SCORING_MIB]
        ]
        entries += [
            *([larger_chunks] if shape.hidden < 4096 else []),  # from there on, it is the default
            Entry("entropy bonus", Call(entropy_coef=0.01)),
            Entry("half masked", Call(), (Target("ms", 0.65, (shape.title, OURS)),), half_masked=True),
            Entry("full logits", Call("full_logits")),
            *(_peer(method, Call(backward=False)) for method in ("trl_head", "verl_head")),
            *(_peer(method, Call()) for method in ("trl_head", "verl_head", "liger_head", "chunked")),
        ]
        yield _case("linear", shape, entries)
    for shape in (shapes[0]._replace(hidden=896), shapes[0]._replace(prompts=1, tokens=256)):
        yield _case("linear", shape, [Entry(label, calls[label]) for label in ("scoring", OURS)])
    # What has to grow: the hidden states' gradient, and a few numbers for each token.
    base = shapes[0]
    growth = Target("mib", 9 * (base.mib + 64 * base.rows / MIB), (base.title, OURS))
    # No bare matmuls beside this one: their logits would take 46 GiB.
    tenfold = base._replace(prompts=10 * base.prompts)
    yield Case("linear", tenfold, (Entry(OURS, Call(), (growth,)),), tenfold.title)


def _ratio_kl(selection: Selection) -> Iterator[Case]:
    calls = [Call(backward=backward, ref_logits=True, ratio_kl=True) for backward in (False, True)]
    peers = [_peer(method, call) for method in ("eager", "compiled", "plain") for call in calls]
    for shape in _shapes(selection, list(LOSS_TARGETS), selection.dtypes):
        yield _case("ratio_kl", shape, [*(Entry(OURS, call) for call in calls), *peers])


_BUILDERS = {
    "loss": _loss,
    "rollouts": _rollouts,
    "options": _options,
    "single_pass": _single_pass,
    "shards": _shards,
    "linear": _linear,
    "ratio_kl": _ratio_kl,
}


def select_cases(selection: Selection, framework: str, on_gpu: bool) -> list[Case]:
    def wanted(entry: Entry, shape: Shape) -> bool:
        if entry.role == "peer" and shape.dtype not in selection.peer_dtypes:
            return False
        home = "torch" if entry.call.inplace else PEERS.get(entry.call.method, (framework,))[0]
        return home == framework

    cases = []
    for suite in selection.suites:
        if suite == "rollouts" and framework == "jax":  # jit compiles for each length, so trainers pad to a few
            continue
        for case in _BUILDERS[suite](selection):
            entries = tuple(entry for entry in case.entries if wanted(entry, case.shape))
            if on_gpu:
                cases.append(replace(case, entries=entries))
            else:
                entries = tuple(entry._replace(targets=()) for entry in entries)
                cases.append(replace(case, shape=case.shape.small(), entries=entries))
    return cases
