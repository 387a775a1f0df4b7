"""The exchange of settings and checksums between JAX's processes, before anything compiles."""

import json
from collections.abc import Callable, Mapping
from typing import TypeVar, cast

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh

from grpo_jax import arrays
from grpo_jax.semantics.arguments.validators import flag
from grpo_jax.semantics.distributed.preflight import Report, checksums, require_agreement, run_and_exchange

T = TypeVar("T")


def _exchange(report: Report) -> dict[str, Report]:
    message = np.frombuffer(json.dumps(report).encode(), np.uint8)
    # Now, even under jit, and outside the caller's mesh.
    with jax.core.eval_context(), jax.set_mesh(None):
        sizes = multihost_utils.process_allgather(np.int32(len(message)))
        messages = multihost_utils.process_allgather(np.pad(message, (0, sizes.max() - len(message))))
    reports = [json.loads(padded[:size].tobytes()) for padded, size in zip(messages, sizes, strict=True)]
    return {f"process {index}": report for index, report in enumerate(reports)}


def agreed(step: Callable[[], tuple[T, Callable[[], Report]]], preflight: object) -> T:
    """`step`'s value. If it raises in one process, or two give different reports, all of them raise."""
    turned_off = isinstance(preflight, (bool, np.bool_)) and not preflight
    if turned_off or jax.process_count() == 1:
        flag("preflight", preflight)
        return step()[0]

    def reporting() -> tuple[T, Report]:
        flag("preflight", preflight)
        value, report = step()
        return value, report()

    value, reports = run_and_exchange(reporting, _exchange)
    require_agreement(reports)
    return value


def own_values(mesh: Mesh | AbstractMesh, given: Mapping[str, object], mask_name: str) -> Report:
    """Checksums of the arguments that this process holds by itself, and JAX takes to be the same in all."""
    if not (mesh.is_multi_process if isinstance(mesh, Mesh) else mesh.size > jax.local_device_count()):
        return {}
    leaves = {**given, **{f"clip_eps[{i}]": eps for i, eps in enumerate(jax.tree.leaves(given.get("clip_eps")))}}
    leaves.update({f"extras[{name!r}]": x for name, x in cast(Mapping[str, object], given.get("extras") or {}).items()})
    values = {
        name: np.asarray(x)
        for name, x in leaves.items()
        if isinstance(x, np.ndarray)
        or (arrays.is_concrete(x) and x.is_fully_addressable)
        or (name in ("cu_seqlens", "support_offsets") and isinstance(x, (list, tuple, range)))
    }
    return checksums(values, values.get(mask_name))
