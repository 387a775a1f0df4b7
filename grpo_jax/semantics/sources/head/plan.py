"""How a linear head multiplies: its route to the gradient, and the sizes of its chunks."""

from typing import Literal, NamedTuple, TypeAlias

from grpo_jax.semantics.arguments.requests import Scoring
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.kernels.head import Hold
from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.records import EntropySlope, Inputs, present

Route: TypeAlias = Literal["single pass", "jacobian", "hold", "recompute"]
"""The forward pass computes the gradients, or a frozen head's `Jacobian`, or keeps its one chunk, or only scores."""

FUSED_SCORING_TOKENS = 4096  # it holds no logits, but a few numbers for each tile of them
LEAST_PAIRED_TOKENS = 2048  # keeps a small model's peak under that of a KL which recomputes both logits


class HeadPlan(NamedTuple):
    fused: bool
    float32_logits: bool
    chunk_tokens: int
    logit_chunk_tokens: int  # fewer, where logits are wider than exponentials
    entropy_slope: EntropySlope
    one_chunk: bool = False
    prefers_hold: bool = False  # to a single pass, where one chunk is enough: that needs no float32 dW
    reads_logits: bool = False  # for score ids or an exact KL, which the fused matmul's epilogue knows nothing of
    paired: bool = False  # with a second head, for an exact KL

    def route(self, wanted: Inputs[bool], single_pass: bool = False) -> Route:
        frozen = wanted.scores and not wanted.weight and not wanted.bias and not self.reads_logits
        if single_pass:
            return "single pass"
        if any(wanted) and self.one_chunk and not (frozen and self.entropy_slope == "never"):
            return "hold"
        return "jacobian" if frozen and self.entropy_slope != "always" else "recompute"

    def hold_for(self, route: Route) -> Hold:
        """The entropy's gradient needs each column's log-probability, which exponentials have too roughly."""
        if route == "recompute":
            return "nothing"
        one_slope = route == "jacobian" or (self.entropy_slope == "never" and not self.reads_logits)
        return "exponentials" if self.fused and one_slope else "logits"

    def chunk_for(self, hold: Hold) -> int:
        if self.fused and hold != "logits" and not self.reads_logits:
            return max(FUSED_SCORING_TOKENS, self.chunk_tokens) if hold == "nothing" else self.chunk_tokens
        return self.logit_chunk_tokens


def default_chunk_tokens(hidden_size: int, least: int) -> int:
    """Each chunk reads and writes all of the float32 dW, so few are best. Up to H tokens cost no memory, as their
    logits are no larger than the final dW that takes their place.
    """
    return max(least, hidden_size // 512 * 512)


def plan_head(xp: Ops[A], scoring: Scoring[A], axes: Axes[A], tokens: int, least: int, can_fuse: bool) -> HeadPlan:
    """`tokens` are one device's, and `can_fuse` is its backend's. A narrower shard takes more tokens at a time."""
    options, hidden = present(scoring.head), scoring.inputs.scores
    paired, dtype = scoring.softmax.reference is not None, xp.dtype_name(hidden)
    default = default_chunk_tokens(hidden.shape[2], max(least, LEAST_PAIRED_TOKENS * paired))
    chunk_tokens = options.chunk_tokens or default * axes.degree("vocabulary")
    halved = options.chunk_tokens is None and options.float32_logits and dtype != "float32"
    fused = can_fuse and dtype == "bfloat16" and hidden.shape[2] > 0
    plan = HeadPlan(fused, options.float32_logits, chunk_tokens, chunk_tokens // (1 + halved), options.entropy_slope)
    if paired:  # two matrices are never held
        return plan._replace(reads_logits=True, paired=True)
    if scoring.batch.score_ids is not None:
        plan = plan._replace(reads_logits=True)
    return plan._replace(one_chunk=True) if tokens <= plan.chunk_for(plan.hold_for("hold")) else plan
