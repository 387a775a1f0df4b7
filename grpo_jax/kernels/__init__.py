"""JAX's backends. Pallas is imported only once it is wanted."""

import jax
from jax import Array

from grpo_jax.kernels.xla import XlaKernels
from grpo_jax.semantics.kernels import Kernels
from grpo_jax.semantics.kernels.backends import Backend, BackendTable


def pallas_obstacle(platform: str) -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs jax 0.11.2 or newer, and so Python 3.12; found jax {jax.__version__}"
    if platform == "cpu":
        return None
    device = jax.local_devices(backend=platform)[0]
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if "cuda" not in device.client.platform_version.lower() or generation not in ("9", "10"):
        return f"it needs a Hopper or data-centre Blackwell GPU, found {device.device_kind}"
    return None


def _load_pallas(platform: str) -> Kernels[Array]:
    from grpo_jax.kernels.pallas import PallasKernels

    return PallasKernels(platform)


BACKENDS = BackendTable[str, Array](
    [Backend("pallas", _load_pallas, pallas_obstacle, needs_gpu=True), Backend("xla", XlaKernels)],
    is_gpu=lambda platform: platform not in ("cpu", "tpu"),
    default_device=jax.default_backend,
)
