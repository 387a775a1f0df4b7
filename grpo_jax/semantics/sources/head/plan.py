"""How a linear head multiplies."""

from typing import Literal, NamedTuple

from grpo_jax.semantics.arguments.requests import Scoring
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.records import EntropySlope, Hold, Inputs, present

FUSED_SCORING_TOKENS = 4096  # it holds no logits, but a few numbers for each tile of them


class HeadPlan(NamedTuple):
    """How a linear head multiplies."""

    fused: bool
    float32_logits: bool
    chunk_tokens: int
    logit_chunk_tokens: int  # fewer, where logits are wider than exponentials
    entropy_slope: EntropySlope
    one_chunk: bool = False
    may_postpone: bool = False  # a single pass of one chunk may leave the weight's gradient to the backward pass

    def hold_for(self, entropy_slope: bool) -> Hold:
        """The entropy's gradient needs each column's log-probability, which exponentials have too roughly."""
        return "exponentials" if self.fused and not entropy_slope else "logits"

    def chunk_for(self, hold: Hold) -> int:
        if self.fused and hold != "logits":
            return max(FUSED_SCORING_TOKENS, self.chunk_tokens) if hold == "nothing" else self.chunk_tokens
        return self.logit_chunk_tokens

    def carry(self, wanted: Inputs[bool]) -> Literal["nothing", "directions", "chunk"]:
        """What a forward pass that knows no slopes prepares, to spare the backward pass the first matmul."""
        frozen = wanted.scores and not wanted.weight and not wanted.bias
        if any(wanted) and self.one_chunk and not (frozen and self.entropy_slope == "never"):
            return "chunk"
        return "directions" if frozen and self.entropy_slope != "always" else "nothing"


def plan_head(
    xp: Ops[A], scoring: Scoring[A], axes: Axes[A], tokens: int, default_chunk_tokens: int, can_fuse: bool
) -> HeadPlan:
    """`tokens` are one device's, and `can_fuse` is its backend's. A narrower shard takes more tokens at a time."""
    options, dtype = present(scoring.head), xp.dtype_name(scoring.inputs.scores)
    chunk_tokens = options.chunk_tokens or default_chunk_tokens * axes.degree("vocabulary")
    halved = options.chunk_tokens is None and options.float32_logits and dtype != "float32"
    plan = HeadPlan(
        can_fuse and dtype == "bfloat16" and scoring.inputs.scores.shape[2] > 0,
        options.float32_logits,
        chunk_tokens,
        chunk_tokens // 2 if halved else chunk_tokens,
        options.entropy_slope,
    )
    if tokens <= plan.chunk_for(plan.hold_for(plan.entropy_slope != "never")):
        return plan._replace(one_chunk=True)
    return plan
