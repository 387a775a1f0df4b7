"""A case's inputs, and what every contender must compute from them.

Rows whose gradient is zero are skipped by our kernels, which would flatter them. So no token is clipped
and, unless a row says so, no advantage is zero.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from harness.framework import Array, Framework, Sampling
from workloads.cases import Call, Entry, Shape
from workloads.supports import Supports, draw_supports

BETA = 0.04
CLIP_EPS = 0.2
TILES = 16
# Peaked enough that the probabilities, not just the action's column, count in a gradient's norm.
LOGIT_STD = 3.0


class Problem(NamedTuple):
    """One entry's arguments, with the expected loss and its derivatives per token, in float64."""

    inputs: tuple[Array, ...]  # differentiable: logits, or hidden states and the head
    arrays: dict[str, Array]
    sampling: Sampling
    loss: float
    by_logp: np.ndarray
    by_entropy: np.ndarray
    cotangents: tuple[np.ndarray, ...]  # the loss is the sum of these times the contender's outputs


def beta_of(call: Call) -> float:
    return 0.0 if call.half_idle else BETA


def uneven_lengths(shape: Shape) -> np.ndarray:
    """One sequence with 8/9 of the tokens, and the others in a geometric series from 1."""
    others = shape.sequences - 1
    spare = max(shape.rows // 9 - others, 0)
    weights = np.geomspace(1, spare + 2, others) - 1
    lengths = 1 + (weights * spare / max(weights.sum(), 1)).astype(int)
    lengths[-1] += spare + others - lengths.sum()
    return np.append(lengths, shape.rows - lengths.sum())


class Workload:
    def __init__(self, framework: Framework, shape: Shape) -> None:
        self.framework, self.shape = framework, shape
        tokens = (shape.sequences, shape.tokens)
        rng = np.random.default_rng(0)
        self.host_ids = rng.integers(shape.vocab, size=tokens)
        self.rewards = rng.standard_normal((shape.prompts, shape.samples)).astype(np.float32)
        self.noise = rng.uniform(-0.05, 0.05, (2, *tokens))
        self.temperatures = rng.uniform(0.6, 1.2, tokens)
        self._scores: dict[tuple[object, ...], tuple[np.ndarray, np.ndarray]] = {}
        if shape.hidden:
            head_std = LOGIT_STD / shape.hidden**0.5
            self.inputs: tuple[Array, ...] = (
                framework.random((*tokens, shape.hidden), shape.dtype, 1.0, seed=0),
                framework.random((shape.vocab, shape.hidden), shape.dtype, head_std, seed=1),
            )
        else:
            self.inputs = (framework.random((*tokens, shape.vocab), shape.dtype, LOGIT_STD, seed=0),)

    @cached_property
    def reference(self) -> tuple[Array, np.ndarray]:
        """Logits near the policy's, and their log-probabilities."""
        logits = self.inputs[0]
        logits = self.framework.random(tuple(logits.shape), self.shape.dtype, 0.1, seed=1, around=logits)
        return logits, self.framework.score((logits,), self._sampling(Call(), None))[0]

    def _sampling(self, call: Call, supports: Supports | None) -> Sampling:
        upload = self.framework.upload
        temperatures = self.temperatures if call.token_temperatures else np.full(self.host_ids.shape, call.temperature)
        divisors = upload(temperatures / call.logit_scale)
        if supports is None:
            return Sampling(upload(self.host_ids), divisors, None)
        return Sampling(upload(supports.actions), divisors, upload(supports.places(self.shape)))

    def problem(self, entry: Entry) -> Problem:
        framework, shape, call = self.framework, self.shape, entry.call
        supports = draw_supports(shape, call.support, entry.spread) if call.support else None
        sampling = self._sampling(call, supports)
        key = call.temperature, call.token_temperatures, call.logit_scale, call.support, entry.spread
        if key not in self._scores:
            self._scores[key] = framework.score(self.inputs, sampling)
        logps, entropy = self._scores[key]
        lengths = uneven_lengths(shape) if entry.uneven else np.full(shape.sequences, shape.tokens)
        rewards, beta = self.rewards.copy(), beta_of(call)
        rewards[: shape.prompts // 2 if call.half_idle else 0] = 0
        centred = rewards - rewards.mean(1, keepdims=True, dtype=np.float64)
        advantages = (centred / np.maximum(centred.std(1, keepdims=True), 1e-6)).ravel()
        advantage = np.repeat(advantages, lengths).reshape(logps.shape)
        mask = np.ones(logps.shape, bool)
        if entry.half_masked:
            mask[:, shape.tokens // 2 :] = False

        # The policy has moved a little towards its advantages, which also keeps the loss away from 0.
        old_logps = logps - 0.05 * np.sign(advantage) + self.noise[0]
        ref_logps = self.reference[1] if call.ref_logits else logps + 2 * self.noise[1]
        ratio, d, share = np.exp(logps - old_logps), ref_logps - logps, mask / mask.sum()
        terms = -advantage * ratio + beta * (np.expm1(d) - d) - call.entropy_coef * entropy
        cotangents = (-advantage * share, BETA * share) if call.ratio_kl else (np.ones(()),)

        host: dict[str, Any] = {"ids": self.host_ids, "old_logps": old_logps}
        host["mask"] = mask.astype(np.int64) if call.int64_mask else mask
        if not call.ref_logits:
            host["ref_logps"] = ref_logps
        if call.token_temperatures:
            host["temperature"] = self.temperatures
        if supports and call.padded_support:
            host |= {"ids": supports.actions, "support_ids": supports.ids.reshape(*logps.shape, call.support)}
        elif supports:
            host |= {"ids": supports.actions, "support_ids": supports.ids, "support_offsets": supports.offsets}
        if call.packed:
            host = {name: value.ravel() for name, value in host.items()}
            host["cu_seqlens"] = np.cumsum([0, *lengths]).astype(np.int32)
        host |= {"rewards": rewards.ravel(), "advantages": advantages}
        if call.ratio_kl:
            host["by_ratio"], host["by_kl"] = cotangents
        if call.method == "shard":
            # The other ranks' tiles hold no probability, so the answer is that of this shard alone.
            host["other_tiles"] = np.zeros((TILES - TILES // call.tp, 3, *logps.shape))
            host["other_tiles"][:, 0] = -1e30
            host["upstream"] = np.ones(())
        if call.method == "head_shard":
            host["empty_tile"] = np.reshape([-1e30, 0, 0], (3, 1, 1))  # the same, for any number of tokens
        arrays = {name: framework.upload(value) for name, value in host.items()}

        rows = framework.add_spare_row if call.spare_row else lambda logits: logits
        if call.ref_logits:
            arrays["ref_logits"] = rows(self.reference[0])
        return Problem(
            (rows(self.inputs[0]), *self.inputs[1:]),
            arrays,
            sampling,
            float((terms * share).sum()),
            (-advantage * ratio - beta * np.expm1(d)) * share,
            -call.entropy_coef * share,
            cotangents,
        )
