"""The suites that start from hidden states, with their targets on an H100."""

from collections.abc import Iterator

from benchmarks.cases import MIB, OURS, Call, Case, Entry, Selection, Shape, Target, peer, with_units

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


def linear(selection: Selection) -> Iterator[Case]:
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
            Entry("half masked", Call(), (Target("relative", 0.65, (shape.title, OURS)),), half_masked=True),
            Entry("full logits", Call("full_logits")),
            *(peer(method, Call(backward=False)) for method in ("trl_head", "verl_head")),
            *(peer(method, Call()) for method in ("trl_head", "verl_head", "liger_head", "chunked")),
        ]
        yield with_units("linear", shape, entries)
    for shape in (shapes[0]._replace(hidden=896), shapes[0]._replace(prompts=1, tokens=256)):
        yield with_units("linear", shape, [Entry(label, calls[label]) for label in ("scoring", OURS)])
    # What has to grow: the hidden states' gradient, and a few numbers for each token.
    base = shapes[0]
    growth = Target("mib", 9 * (base.mib + 64 * base.rows / MIB), (base.title, OURS))
    # No bare matmuls beside this one: their logits would take 46 GiB.
    tenfold = base._replace(prompts=10 * base.prompts)
    yield Case("linear", tenfold, (Entry(OURS, Call(), (growth,)),), tenfold.title)
