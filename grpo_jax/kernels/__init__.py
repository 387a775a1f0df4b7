"""The two backends, and the choice between them. Pallas is imported only once it is wanted."""

import functools
import importlib.util
from typing import Any

import jax
from jax import Array

from grpo_jax import arrays
from grpo_jax.kernels.xla import XlaKernels
from grpo_jax.semantics.backends import choose
from grpo_jax.semantics.portable import Kernels


def pallas_obstacle(platform: str) -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs jax 0.11.2 or newer, and so Python 3.12; found jax {jax.__version__}"
    if importlib.util.find_spec("absl") is None:
        return "Mosaic GPU imports absl-py, which is not installed; install the jax-cuda extra"
    if platform == "cpu":
        return None
    device = jax.local_devices(backend=platform)[0]
    capability = str(getattr(device, "compute_capability", ""))
    if "cuda" not in device.client.platform_version.lower() or capability.partition(".")[0] not in (
        "9",
        "10",
    ):
        return f"it needs a Hopper or data-centre Blackwell GPU, found {device.device_kind}"
    return None


@functools.cache
def load(name: str, interpreted: bool = False) -> Kernels:
    if name == "xla":
        return XlaKernels()
    from grpo_jax.kernels.tuned import PallasKernels

    return PallasKernels(interpreted)


def select(backend: str | None, like: Array, mesh: Any = None) -> Kernels:
    platform = mesh.devices.flat[0].platform if isinstance(mesh, jax.sharding.Mesh) else arrays.platform(like)
    name = choose(backend, "pallas", "xla", platform in ("gpu", "cuda", "rocm"), lambda: pallas_obstacle(platform))
    return load(name, name == "pallas" and platform == "cpu")
