"""Real ranks on loopback. `torch_ranks` has the scenarios."""

import pytest
import torch
from processes import HELPERS, run_all
from twins import require


def run_ranks(folder, world, transport, device, backend, parts="logits,head"):
    require(backend)
    arguments = (world, transport, device, backend, parts)
    outputs = run_all([[HELPERS / "torch_ranks.py", folder / "store", rank, *arguments] for rank in range(world)])
    assert all("all scenarios passed" in output for output in outputs)


def test_four_gloo_ranks(tmp_path):
    run_ranks(tmp_path, 4, "gloo", "cpu", "native")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs the kernels themselves")
def test_four_gloo_ranks_in_the_triton_interpreter(tmp_path):
    run_ranks(tmp_path, 4, "gloo", "cpu", "triton", "brief")


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "parts"), [("triton", "logits"), ("native", "logits"), ("triton", "head")])
@pytest.mark.large(gib=32)
def test_four_gloo_ranks_sharing_a_gpu(tmp_path, backend, parts):
    run_ranks(tmp_path, 4, "gloo", "cuda", backend, parts)


def test_every_collective_in_a_group_of_one(tmp_path):
    run_ranks(
        tmp_path, 1, *(("nccl", "cuda", "triton") if torch.cuda.is_available() else ("gloo", "cpu", "native")), "alone"
    )


@pytest.mark.multi_gpu
def test_nccl(tmp_path):
    run_ranks(tmp_path, 4 if torch.cuda.device_count() >= 4 else 2, "nccl", "cuda", "triton")
