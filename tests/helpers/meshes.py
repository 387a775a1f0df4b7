"""Meshes of the eight devices that a CPU run has."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

eight_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices, as a CPU run has")


def mesh_of(dp, sp, tp, kind=AxisType.Auto):
    devices = np.array(jax.devices()[: dp * sp * tp]).reshape(dp, sp, tp)
    return Mesh(devices, ("dp", "sp", "tp"), axis_types=(kind,) * 3)
