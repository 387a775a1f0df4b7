"""The suites that start from hidden states, with their targets on an H100."""

from collections.abc import Iterator

from workloads.cases import MIB, OURS, Call, Case, Entry, Selection, Shape, Target, peer, with_units

# A head's time over that of the bare matmuls, and a step's MiB, at each of these hidden sizes.
HIDDEN_SIZES = (1536, 4096)
THROUGH_LOGPS = "through linear_token_logps"
HEAD_TARGETS = {
    "scoring": (1.08, 1.04),
    OURS: (1.18, 1.05),
    "float32 logits": (1.20, 1.10),
    "half the advantages 0": (0.82, 0.76),
    THROUGH_LOGPS: (1.52, 1.45),
    "the same, frozen head": (0.80, 0.75),
}
HEAD_MIB, HEAD_STEP_MIB = {"scoring": (200, 200), THROUGH_LOGPS: (900, 1900)}, (1736, 4202)
FUNCTION_TARGET, SMALL_STEP_TARGET = 1.20, 1.35  # at the first hidden size
SHARD_DEGREE, SHARD_TARGET = 8, 1.20  # a rank's step over its own three bare matmuls
SUPPORT_TARGETS = {8: (0.07, 0.04), 28: (0.20, 0.20)}  # a step over the three bare matmuls, by ids for each token
FUNCTION_SURROGATE = Entry("function surrogate", Call(function_surrogate=True), beside_plain=True)
TOKEN_TEMPERATURES = Entry(
    "temperature array, logit_scale",
    Call(token_temperatures=True, logit_scale=0.8),
    (Target("over_plain", 1.03),),
    beside_plain=True,
)


def _head(selection: Selection, hidden: int = HIDDEN_SIZES[0]) -> Shape:
    return Shape(tokens=512, dtype=selection.dtypes[0], hidden=hidden)


def linear(selection: Selection) -> Iterator[Case]:
    calls = {
        "scoring": Call("token_logps", backward=False),
        OURS: Call(),
        "float32 logits": Call(float32_logits=True),
        "half the advantages 0": Call(half_idle=True),
        THROUGH_LOGPS: Call("token_logps"),
        "the same, frozen head": Call("token_logps", frozen=True),
    }
    function = Entry(FUNCTION_SURROGATE.label, FUNCTION_SURROGATE.call, (Target("relative", FUNCTION_TARGET),))
    only_when_narrow = [Entry("chunk_tokens=4096", Call(chunk_tokens=4096)), function]
    shapes = [_head(selection, hidden) for hidden in HIDDEN_SIZES]
    for i, shape in enumerate(shapes):
        entries = [
            Entry(label, call, (Target("relative", HEAD_TARGETS[label][i]), Target("mib", mib)))
            for label, call in calls.items()
            for mib in [HEAD_MIB.get(label, HEAD_STEP_MIB)[i]]
        ]
        entries += [
            *(only_when_narrow if shape.hidden < 4096 else []),  # from there on, that chunk is the default
            Entry("entropy bonus", Call(entropy_coef=0.01)),
            Entry("half masked", Call(), (Target("relative", 0.65, (shape.title, OURS)),), half_masked=True),
            Entry("full logits", Call("full_logits")),
            *(peer(method, Call(backward=False)) for method in ("trl_head", "verl_head")),
            *(peer(method, Call()) for method in ("trl_head", "verl_head", "liger_head", "chunked")),
        ]
        yield with_units("linear", shape, entries)
    scoring, small = Entry("scoring", calls["scoring"]), Entry(OURS, Call(), (Target("relative", SMALL_STEP_TARGET),))
    yield with_units("linear", shapes[0]._replace(hidden=896), [scoring, Entry(OURS, Call())])
    yield with_units("linear", shapes[0]._replace(prompts=1, tokens=256), [scoring, small])
    # What has to grow: the hidden states' gradient, and a few numbers for each token.
    base = shapes[0]
    growth = Target("mib", 9 * (base.mib + 64 * base.rows / MIB), (base.title, OURS))
    # No bare matmuls beside this one: their logits would take 46 GiB.
    tenfold = base._replace(prompts=10 * base.prompts)
    entries = [Entry(label, calls[label], (growth,)) for label in (OURS, THROUGH_LOGPS)]
    yield Case("linear", tenfold, tuple(entries), tenfold.title)


def head_shards(selection: Selection) -> Iterator[Case]:
    shape = _head(selection, HIDDEN_SIZES[1])._replace(vocab=Shape().vocab // SHARD_DEGREE)
    call, targets = Call("head_shard", tp=SHARD_DEGREE), (Target("relative", SHARD_TARGET),)
    entries = (
        Entry("three matmuls", Call("matmuls")),
        Entry(f"one rank of TP={SHARD_DEGREE}", call, targets),
        Entry("the same, num_vocab_tiles=16", call._replace(num_vocab_tiles=16), targets),
    )
    yield Case("head_shards", shape, entries, shape.title)


def head_options(selection: Selection) -> Iterator[Case]:
    shape, function = _head(selection), FUNCTION_SURROGATE._replace(targets=(Target("over_plain", 1.04),))
    # The plain call is the measure here, so no bare matmuls need compiling.
    yield Case("head_options", shape, (Entry(OURS, Call()), TOKEN_TEMPERATURES, function), shape.title)


def supports(selection: Selection) -> Iterator[Case]:
    """The spreads of 8 ids have the same shapes, and so share what is compiled."""
    few = Call(support=8)
    narrow, wide = (
        [
            Entry(f"{ids} ids", Call(support=ids), (Target("relative", most[i]),))
            for ids, most in SUPPORT_TARGETS.items()
        ]
        for i in range(len(HIDDEN_SIZES))
    )
    entries = [
        *narrow,
        Entry("8 ids", few._replace(method="token_logps", backward=False)),
        Entry("28 ids, padded", Call(support=28, padded_support=True)),
        Entry("8 ids, skewed", few, spread="skewed"),
        Entry("8 ids, one in all", few, spread="one id in all"),
        peer("trl_head", few._replace(padded_support=True))._replace(label="TRL's chunked head, 8 ids"),
    ]
    yield with_units("supports", _head(selection), entries)
    yield with_units("supports", _head(selection, HIDDEN_SIZES[1]), wide)
    yield with_units("supports", Shape(dtype=selection.dtypes[0]), [Entry("8 ids, from logits", few)])
