"""The suites that start from logits, with their targets on an H100, and the choice among all suites."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from workloads import head_suites
from workloads.cases import OURS, PEERS, Call, Case, Entry, Selection, Shape, Target, peer, with_units

# In copies of the logits: forward, and forward with backward.
LOSS_TARGETS = {32768: (1.10, 2.20), 50257: (1.20, 2.30), 131072: (1.04, 2.06), 151936: (1.04, 2.06)}
# A step may take this many copies, with two passes and with one, or else this share of TRL's time.
ROLLOUT_TARGETS, ROLLOUT_SHARE_OF_TRL = (1.6, 1.25), 0.65
SINGLE_PASS_TARGETS = {32768: 1.35, 131072: 1.20, 151936: 1.20}
SINGLE_PASS_VOCABULARIES = (4096, 32768, 50257, 128256, 131072, 151936, 262144)
SHARD_TARGETS = {1: 2.2, 8: 2.5}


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
        entries += [peer(method, call) for method in methods for call in (forward, step)]
        entries.append(peer("liger", step._replace(inplace=True))._replace(label="Liger, in place"))
        yield with_units("loss", shape, entries)
    smallest = min(shapes, key=lambda shape: shape.mib)
    if smallest.mib <= 1024:
        tenfold = (Target("ms", 10, (smallest.title, OURS)),)
        entries = [Entry(OURS, call, tenfold) for call in (forward, step)]
        yield with_units("loss", smallest._replace(prompts=10 * smallest.prompts), entries)


def _rollouts(selection: Selection) -> Iterator[Case]:
    """Micro-batches small enough for the host's time to show."""
    step = Call(int64_mask=True)
    for config in selection.configs or [Shape(prompts=1, tokens=400), Shape(), Shape(vocab=32768)]:
        shape, trl = config._replace(dtype=selection.dtypes[0]), peer("trl", step)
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
            peer("liger", step),
        ]
        yield with_units("rollouts", shape, entries)


def _options(selection: Selection) -> Iterator[Case]:
    shape = Shape(dtype=selection.dtypes[0])
    within = (Target("ms", 1.05, (shape.title, OURS)),)
    entries = [
        Entry(OURS, Call(), (Target("relative", 1.56),)),
        Entry("temperature, entropy", Call(temperature=0.7, entropy_coef=0.01), within),
        head_suites.TOKEN_TEMPERATURES,
        head_suites.FUNCTION_SURROGATE,
        Entry("packed", Call(packed=True), within),
        Entry("logits_offset", Call(spare_row=True), within),
        Entry("logits[:, :-1]", Call("sliced", spare_row=True)),
        peer("liger", Call()),
    ]
    yield with_units("options", shape, entries)
    # 36,864 tokens: one sequence of 32,768 and 31 that share the rest, beside as many tokens unpacked.
    shape = shape._replace(tokens=1152)
    within = (Target("ms", 1.05, (shape.title, OURS)),)
    yield with_units(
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
        yield with_units("single_pass", shape, entries)


def _shards(selection: Selection) -> Iterator[Case]:
    for tp, limit in SHARD_TARGETS.items():
        shape = Shape(vocab=Shape().vocab // tp, dtype=selection.dtypes[0])
        entry = Entry(f"one rank of TP={tp}", Call("shard", ref_logits=True, tp=tp), (Target("relative", limit),))
        yield with_units("shards", shape, [entry])


def _ratio_kl(selection: Selection) -> Iterator[Case]:
    calls = [Call(backward=backward, ref_logits=True, ratio_kl=True) for backward in (False, True)]
    peers = [peer(method, call) for method in ("eager", "compiled", "plain") for call in calls]
    for shape in _shapes(selection, list(LOSS_TARGETS), selection.dtypes):
        yield with_units("ratio_kl", shape, [*(Entry(OURS, call) for call in calls), *peers])


_BUILDERS = {
    "loss": _loss,
    "rollouts": _rollouts,
    "options": _options,
    "single_pass": _single_pass,
    "shards": _shards,
    "linear": head_suites.linear,
    "head_shards": head_suites.head_shards,
    "head_options": head_suites.head_options,
    "supports": head_suites.supports,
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
