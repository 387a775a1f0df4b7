"""What a step costs the host: its launches, its PyTorch operations and its depth. Raise no limit here lightly."""

import collections
import inspect
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from twins import DEVICE, require

import grpo_torch

ALLOCATIONS = ("empty", "empty_like", "new_empty")


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.paused = collections.Counter(), False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not self.paused:
            self.operations["views" if function.is_view else "allocations" if name in ALLOCATIONS else name] += 1
        return function(*args, **(kwargs or {}))


@pytest.fixture
def work(monkeypatch):
    require("triton")
    from grpo_torch.kernels.triton.launch import Launcher

    counting, launches, launch = Counting(), [], Launcher.launch

    def counted(launcher, programs, *arguments):
        frames = [
            frame for frame in inspect.stack(0) if "/grpo_torch/" in frame.filename or "/grpo_jax/" in frame.filename
        ]
        launches.append(SimpleNamespace(name=launcher.kernel.function.fn.__name__, frames=len(frames)))
        counting.paused = True  # the interpreter has operations of its own
        launch(launcher, programs, *arguments)
        counting.paused = False

    monkeypatch.setattr(Launcher, "launch", counted)

    def of(function, *leaves, **keywords):
        ids = torch.arange(8, device=DEVICE).view(4, 2)
        given = {"action_ids": ids, "completion_mask": ids > 0, "old_logps": -ids.float(), "ref_logps": -ids.float()}
        given |= {"rewards": ids[:, 0].float(), "samples_per_prompt": 2, "beta": 0.1, "check": False, **keywords}
        upstream = torch.ones((), device=DEVICE)
        with counting:
            torch.autograd.grad(function(*leaves, **given, backend="triton").loss, leaves, upstream)
        return launches, counting.operations

    return of


def random(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16().requires_grad_()


def computing(operations):
    return sum(count for name, count in operations.items() if name not in ("views", "allocations"))


def test_a_head_s_step_of_one_chunk(work):
    if not grpo_torch.kernels.can_fuse("triton", DEVICE):
        pytest.skip("needs the fused matmul")
    launches, operations = work(grpo_torch.linear_grpo_loss, random(4, 2, 64), random(256, 64))
    assert 0 < len(launches) <= 8 and max(launch.frames for launch in launches) <= 8, launches
    assert computing(operations) <= 11 and operations.total() <= 41, operations


def test_a_step_from_logits(work):
    launches, operations = work(grpo_torch.grpo_loss, random(4, 2, 64))
    assert 0 < len(launches) <= 5 and max(launch.frames for launch in launches) <= 6, launches
    assert computing(operations) <= 1 and operations.total() <= 20, operations


def test_a_step_on_supports(work):
    supports = torch.arange(24, device=DEVICE).view(4, 2, 3)
    launches, operations = work(grpo_torch.linear_grpo_loss, random(4, 2, 64), random(256, 64), support_ids=supports)
    assert 0 < len(launches) <= 16 and max(launch.frames for launch in launches) <= 8, launches
    assert computing(operations) <= 4 and operations.total() <= 43, operations
