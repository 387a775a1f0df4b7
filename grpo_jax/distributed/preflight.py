"""The exchange of settings and checksums between JAX's processes, before anything compiles."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import TypeVar, cast

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from grpo_jax import arrays
from grpo_jax.semantics.arguments.validators import flag
from grpo_jax.semantics.distributed.preflight import Report, checksums, require_agreement, run_and_exchange

T = TypeVar("T")

_MESSAGE_UNIT = 4096  # bytes, so that a new checksum does not compile a new exchange


def _exchange(mesh: Mesh | None, report: Report) -> dict[str, Report]:
    devices = np.array(jax.devices()) if mesh is None else mesh.devices.ravel()
    one_each = NamedSharding(Mesh(devices, "devices"), PartitionSpec("devices"))

    def gathered(own: np.ndarray) -> dict[int, np.ndarray]:
        whole = jax.make_array_from_callback((len(devices), *own.shape), one_each, lambda _: own[None])
        return dict(zip((device.process_index for device in devices), arrays.to_numpy(whole), strict=True))

    message = json.dumps(report).encode()
    # Now, even under jit, and outside the caller's mesh.
    with jax.core.eval_context(), jax.set_mesh(None):
        units = max(map(int, gathered(np.array(len(message) // _MESSAGE_UNIT + 1, np.int32)).values()))
        messages = gathered(np.frombuffer(message.ljust(units * _MESSAGE_UNIT), np.uint8))
    return {f"process {index}": json.loads(messages[index].tobytes()) for index in sorted(messages)}


def agreed(step: Callable[[], tuple[T, Callable[[], Report]]], preflight: object, among: Mesh | None = None) -> T:
    """`step`'s value. If it raises in one process, or two give different reports, all of them raise.

    Every process takes part, or else those that have a device `among` these.
    """
    turned_off = isinstance(preflight, (bool, np.bool_)) and not preflight
    if turned_off or jax.process_count() == 1:
        flag("preflight", preflight)
        return step()[0]

    def reporting() -> tuple[T, Report]:
        flag("preflight", preflight)
        value, report = step()
        return value, report()

    value, reports = run_and_exchange(reporting, functools.partial(_exchange, among))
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
