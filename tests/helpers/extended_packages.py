"""As a script: uses what `test_recipes` added to a copy of the packages."""

import sys
from unittest import mock

sys.path.insert(0, sys.argv[1])

import numpy as np
import torch
import triton_interpreter
from batches import assert_matches, batch, check, expected
from twins import Twin, step

import grpo_torch


def surrogate(*backends):
    triton_interpreter.patch_once_per_launch()
    case = batch((2, 2, 37), surrogate="spo", single_pass=True)
    assert not np.allclose(expected(case).grad, expected({**case, "surrogate": "clip"}).grad, atol=1e-3)
    assert backends
    for backend in backends:
        check(Twin(backend), case)


def backend():
    from grpo_torch.kernels.sycl import SyclKernels

    backends, twin, case = grpo_torch.kernels.BACKENDS, Twin("native"), batch()
    assert [backends.choose(None, torch.device(kind)) for kind in ("xpu", "cpu")] == ["sycl", "native"]
    twin.backend, given = "sycl", {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in case.items()}
    for function in (grpo_torch.grpo_loss, torch.compile(grpo_torch.grpo_loss, fullgraph=True, backend="aot_eager")):
        with mock.patch.object(SyclKernels, "row_stats", autospec=True, side_effect=SyclKernels.row_stats) as kernel:
            result = step(twin, given, function)
        assert result.provenance["backend"] == "sycl" and kernel.call_count == 2
        assert_matches(result, expected(case))


if __name__ == "__main__":
    assert grpo_torch.__file__.startswith(sys.argv[1])
    {"surrogate": surrogate, "backend": backend}[sys.argv[2]](*sys.argv[3:])
    print("the recipe works")
