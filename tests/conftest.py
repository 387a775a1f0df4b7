"""Every backend runs on the GPU if there is one; otherwise the real kernels run in their interpreters."""

import gc
import os
from pathlib import Path

import pytest
import torch
import triton_interpreter
from xla_options import QUICK_FLAGS

GIB = 1 << 30
GIB_FOR_EACH_WORKER = 4  # two CUDA contexts, a test's tensors, and the scripts that it starts
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("XLA_FLAGS", QUICK_FLAGS)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the workers, which already have a core each
triton_interpreter.patch_once_per_launch()
triton_interpreter.check_read_only_arguments()
# The workers share one GPU, so none may keep memory that it is not using.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")

import jax  # noqa: E402
import pallas_interpreter  # noqa: E402
from twins import BACKENDS, JAX_BACKENDS, TORCH_BACKENDS, Twin, require  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
torch.set_num_threads(1)
if not HAS_GPU:
    pallas_interpreter.keep_operands_on_the_host()
    jax.config.update("jax_traceback_in_locations_limit", 0)  # only profiles and dumps of HLO show them
    # Tracing makes millions of objects that stay cached, and the collector would walk them again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def pytest_collection_modifyitems(items):
    for item in items:
        for marker, needed in (("gpu", 1), ("multi_gpu", 2)):
            if item.get_closest_marker(marker) and torch.cuda.device_count() < needed:
                item.add_marker(pytest.mark.skip(reason=f"needs {needed} GPU(s)"))


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    workers = yield
    return min(workers, max(torch.cuda.mem_get_info()[0] // (GIB_FOR_EACH_WORKER * GIB), 1)) if HAS_GPU else workers


@pytest.fixture(autouse=HAS_GPU)
def share_the_gpu(request, tmp_path_factory):
    """Tests marked `large` run one at a time, and only if they fit. Each test gives its memory back."""
    with open(tmp_path_factory.getbasetemp().parent / "large.lock", "w") as lock:
        if large := request.node.get_closest_marker("large"):
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
            free, needed = torch.cuda.mem_get_info()[0] / GIB, large.kwargs["gib"]
            if free < needed + GIB_FOR_EACH_WORKER:
                pytest.skip(f"needs {needed} GiB of GPU memory and room for the other workers; {free:.0f} are free")
        yield
        if large:
            gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True, scope="module")
def drop_compiled_programs():
    """XLA maps memory for each kernel that it compiles, and crashes at Linux's limit of 65,530 maps for a process."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and len(maps.read_bytes().splitlines()) > 35_000:
        jax.clear_caches()
        gc.collect()


def _twin(request):
    require(request.param)
    return Twin(request.param)


twin = pytest.fixture(_twin, params=BACKENDS, name="twin")
tuned = pytest.fixture(_twin, params=["triton", "pallas"], name="tuned")
portable = pytest.fixture(_twin, params=["native", "xla"], name="portable")
torch_twin = pytest.fixture(_twin, params=TORCH_BACKENDS, name="torch_twin")
jax_twin = pytest.fixture(_twin, params=JAX_BACKENDS, name="jax_twin")
