"""What ranks tell each other before a distributed call, so that all of them raise if one would."""

import zlib
from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from grpo_jax.semantics.arguments.requests import Request, Scoring
from grpo_jax.semantics.arguments.validators import LossContractError
from grpo_jax.semantics.distributed.contracts import digest, refuse_singletons
from grpo_jax.semantics.namespace import A

T = TypeVar("T")
Rank = TypeVar("Rank")

Report: TypeAlias = dict[str, object]
"""What a rank tells the others. `{"error": message}` if its own input is bad."""


def _raise_reported(reports: Mapping[Rank, Report], cause: Exception | None) -> None:
    for rank, report in reports.items():
        if "error" in report:
            raise LossContractError(f"Preflight: {rank} has bad input. {report['error']}") from cause


def run_and_exchange(
    step: Callable[[], tuple[T, Report]], exchange: Callable[[Report], dict[Rank, Report]]
) -> tuple[T, dict[Rank, Report]]:
    """`step`'s value and every rank's report. Every rank sees the same reports, so all raise or none does."""
    try:
        value, report = step()
    except Exception as error:
        _raise_reported(exchange({"error": f"{type(error).__name__}: {error}"}), error)
        raise
    reports = exchange(report)
    _raise_reported(reports, None)
    return value, reports


def require_agreement(reports: Mapping[Rank, Report]) -> None:
    (first_rank, first), *others = reports.items()
    for rank, report in others:
        for name in {**first, **report}:
            if first.get(name) != report.get(name):
                raise LossContractError(
                    f"Preflight: ranks disagree on {name}. {first_rank} has {first.get(name)!r} and {rank} has "
                    f"{report.get(name)!r}. Pass the same on every rank."
                )


def checksums(arrays: Mapping[str, ArrayLike], mask: ArrayLike | None = None) -> Report:
    """Equal for equal values, whatever their dtype and whatever an array of the mask's shape holds where masked."""
    report: Report = {}
    for name, array in arrays.items():
        values = np.asarray(array, np.float64)
        if mask is not None and values.shape == np.shape(mask):
            values = np.where(mask, values, 0.0)
        elif mask is not None and values.shape[:-1] == np.shape(mask):  # with a value for each score id
            values = np.where(np.asarray(mask)[..., None], values, 0.0)
        canonical = np.where(np.isnan(values), np.nan, values + 0.0)  # one NaN, and no -0
        if values.ndim == 0:
            report[f"the value of {name}"] = repr(canonical.item())
        else:
            report[f"the checksum of {name}"] = zlib.crc32(canonical.tobytes())
    return report


def scoring_identity(scoring: Scoring[A]) -> Report:
    """The settings that must be equal on all ranks for them to score alike."""
    softmax, temperature = scoring.softmax, scoring.batch.temperature
    return {
        "temperature": float(temperature) if isinstance(temperature, (float, np.floating)) else "an array",
        "logit_scale": softmax.logit_scale,
        "softcap": softmax.softcap,
        "entropy": softmax.entropy,
        "support_ids": scoring.batch.support is not None,
    }


def loss_identity(request: Request[A]) -> Report:
    """The settings that must be equal on all ranks for them to compute one loss. Refuses groups of one."""
    scoring, batch, groups = request.scoring, request.scoring.batch, request.groups
    refuse_singletons(groups.known or ())
    optional: Report = {"support_ids": batch.support is not None, "extras": request.custom and request.custom.names}
    second, softmax = scoring.reference, scoring.softmax
    if request.ref_scoring is not None:
        second, softmax = request.ref_scoring.inputs, request.ref_scoring.softmax
    if second is not None and second.weight is not None:
        optional["ref_hidden's width and item size"] = second.scores.shape[2], second.scores.itemsize
        optional["the reference's scale and cap"] = softmax.logit_scale, softmax.softcap, softmax.reference
    return {
        **request.objective.identity(),
        **{name: value for name, value in optional.items() if value},
        "group_boundaries": groups.size or digest({"known": groups.known}),
        "rewards": batch.rewards is not None,
        "ref_logits": scoring.reference is not None,
        "ref_logps": batch.ref_logps is not None,
        "old_logps": batch.old_logps is not None,
        "cu_seqlens": batch.cu_seqlens is not None,
        "padded_seq_len": scoring.token_shape[1:] if batch.cu_seqlens is None else (),
    }
