"""Every backend runs on the GPU if there is one; otherwise the real kernels run in their interpreters."""

import os

import pytest
import torch
import triton_interpreter

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Compiling takes most of the time. The tests of bits across meshes turn the optimiser back on.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
triton_interpreter.patch_once_per_launch()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax  # noqa: E402
from twins import BACKENDS, Twin, require  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        for marker, needed in (("gpu", 1), ("multi_gpu", 2)):
            if item.get_closest_marker(marker) and torch.cuda.device_count() < needed:
                item.add_marker(pytest.mark.skip(reason=f"needs {needed} GPU(s)"))


def _twin(request):
    require(request.param)
    return Twin(request.param)


twin = pytest.fixture(_twin, params=BACKENDS, name="twin")
tuned = pytest.fixture(_twin, params=["triton", "pallas"], name="tuned")
portable = pytest.fixture(_twin, params=["native", "xla"], name="portable")
torch_twin = pytest.fixture(_twin, params=["native", "triton"], name="torch_twin")
jax_twin = pytest.fixture(_twin, params=["xla", "pallas"], name="jax_twin")
