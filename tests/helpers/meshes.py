"""Meshes of the eight devices that a CPU run has."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

eight_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices, as a CPU run has")


def mesh_of(dp, sp, tp, kind=AxisType.Auto):
    devices = np.array(jax.devices()[: dp * sp * tp]).reshape(dp, sp, tp)
    return Mesh(devices, ("dp", "sp", "tp"), axis_types=(kind,) * 3)


def collectives(program):
    """(operation, dtype, elements) of each collective's results."""
    lines = re.findall(
        r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(", program.as_text()
    )
    return [
        (operation, dtype, int(np.prod([int(size) for size in sizes.split(",") if size])))
        for types, operation in lines
        for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", types)
    ]
