"""Each process schedules the whole batch by itself, and JAX does not check that they were given the same one."""

from collections.abc import Mapping

import jax
import numpy as np

from grpo_jax.distributed.preflight import agreed, own_values
from grpo_jax.models.placement import Placement
from grpo_jax.semantics.arguments.validators import LossContractError
from grpo_jax.semantics.distributed.preflight import Report

_ROWS = ("input_ids", "attention_mask")


def require_the_same_arguments(placement: Placement, given: Mapping[str, object]) -> None:
    """Raises `LossContractError` in all of the mesh's processes if two of them differ."""
    if (mesh := placement.mesh) is None or not mesh.is_multi_process:
        return

    def report() -> Report:
        rows, others = ({k: x for k, x in given.items() if (k in _ROWS) == wanted} for wanted in (True, False))
        settings = {name: ", ".join(map(str, filter(np.isscalar, jax.tree.leaves(x)))) for name, x in given.items()}
        return own_values(mesh, rows, "attention_mask") | own_values(mesh, others, "completion_mask") | settings

    try:
        agreed(lambda: (None, report), True, mesh)
    except LossContractError as error:
        error.add_note(
            "If each process has its own rows, join them with jax.make_array_from_process_local_data, and pass those "
            "global arrays."
        )
        raise
