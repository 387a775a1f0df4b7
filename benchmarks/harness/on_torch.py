"""Running, checking and timing in PyTorch."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from contenders import common, head_shard, torch_peers
from harness.framework import Arrays, Contender, Sampling
from harness.torch_lengths import Resized
from workloads.cases import OURS, UNITS, Call, Shape
from workloads.lengths import longest

LEAD_IN_CALLS = 3  # fill the device's queue before the first lap


def _copy(inputs: Arrays, arrays: dict[str, Tensor]) -> tuple[Arrays, Arrays]:
    return (inputs[0].clone(),), ()


def _matmul(inputs: Arrays, arrays: dict[str, Tensor]) -> tuple[Arrays, Arrays]:
    return (inputs[0].flatten(0, 1) @ inputs[1].T,), ()


def _matmuls(inputs: Arrays, arrays: dict[str, Tensor]) -> tuple[Arrays, Arrays]:
    hidden, weight = inputs[0].flatten(0, 1), inputs[1]
    logits = hidden @ weight.T
    return (logits @ weight, logits.T @ hidden), ()


def _with_gradients(contender: Contender, call: Call) -> Contender:
    def step(inputs: Arrays, a: dict[str, Tensor]) -> tuple[Arrays, Arrays]:
        outputs = contender(inputs, a)
        cotangents = (a["by_ratio"], a["by_kl"]) if call.ratio_kl else None
        return outputs, torch.autograd.grad(
            outputs, inputs[:1] if call.frozen else inputs, cotangents
        ) if call.backward else ()

    return step


def _score(inputs: Arrays, sampling: Sampling, sequence: int) -> tuple[Tensor, Tensor]:
    """`inputs` has that sequence's rows alone."""
    ids = sampling.ids[sequence]
    logits = inputs[0][: len(ids)] if len(inputs) == 1 else inputs[0] @ inputs[1].T
    z = logits.float() / sampling.divisors[sequence, :, None]
    if sampling.places is None:
        logps = finite = z.log_softmax(-1)
    else:
        outside = z.new_ones(z.numel(), dtype=torch.bool).index_fill_(0, sampling.places[sequence], False).view_as(z)
        logps = z.masked_fill(outside, -torch.inf).log_softmax(-1)
        finite = logps.masked_fill(outside, 0)
    return logps.gather(-1, ids[:, None])[:, 0], -(logps.exp() * finite).sum(-1)


def _squares(got: Tensor, want: Tensor) -> Tensor:
    return torch.stack([(got.float() - want.float()).square().sum(), want.float().square().sum()])


class Program:
    def __init__(self, shape: Shape, call: Call, inputs: Arrays, arrays: dict[str, Tensor]) -> None:
        self.notes: dict[str, Any] = {}
        self.shape, self.call, self.inputs, self.arrays, self.on_gpu = shape, call, inputs, arrays, inputs[0].is_cuda
        self.graph: torch.cuda.CUDAGraph | None = None
        if call.method in UNITS:
            self.step = _copy if call.method == "copy" else _matmuls if call.backward else _matmul
        elif call.method == "shard":
            self.step = common.shard_step("grpo_torch", shape, call, self.notes)
        elif call.method == "head_shard":
            self.step = head_shard.step_of("grpo_torch", shape, call, self.notes)
        else:
            if call.method in (OURS, "sliced", "full_logits"):
                contender = common.ours("grpo_torch", shape, call, self.notes)
            elif call.method == "token_logps":
                contender = common.through_logps("grpo_torch", torch, shape, call)
            else:
                contender = torch_peers.peer(call, self.on_gpu)
            self.step = _with_gradients(contender, call)
            # A head that only scores is told so, as under `no_grad`.
            trained = 0 if shape.hidden and not call.backward else 1 if call.frozen else len(inputs)
            self.inputs = tuple(value.detach().requires_grad_(i < trained) for i, value in enumerate(inputs))

    def _usable_inputs(self) -> Arrays:
        return (self.inputs[0].detach().clone().requires_grad_(),) if self.call.inplace else self.inputs

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def run(self) -> tuple[Arrays, Arrays]:
        return self.step(self._usable_inputs(), self.arrays)

    def extra_bytes(self) -> int | None:
        if not self.on_gpu:
            return None
        inputs = self._usable_inputs()
        torch.cuda.reset_peak_memory_stats()
        # Requested, not allocated: the allocator's rounding depends on what ran before.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        self.step(inputs, self.arrays)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    def seconds_per_call(self, calls: int) -> float:
        # A shard's figure is its kernels' work alone, so a graph takes the host out of it.
        if self.call.method == "shard" and self.on_gpu and self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.run()
            self.graph.replay()
        launch = self.run if self.graph is None else self.graph.replay
        self._wait()
        clock = [time.perf_counter()]
        for _ in range(calls):
            launch()
            clock.append(time.perf_counter())
        self._wait()
        seconds = (time.perf_counter() - clock[0]) / calls
        # Only the first calls: later ones may wait for room in the device's queue.
        self.notes["host_ms"] = 1e3 * statistics.median(np.diff(clock[:10]).tolist())
        return seconds

    def seconds_after_lead_in(self, calls: int) -> float:
        return self._time([[(self.inputs, self.arrays)] * calls])[0]

    def prepare(self, laps: Sequence[Sequence[int]]) -> Callable[[slice], list[float]]:
        resized = Resized(self.shape, self.call, self.inputs, self.arrays)
        arguments = [[resized.at(length) for length in lap] for lap in laps]
        self.step(*resized.at(longest(self.shape)))  # or the allocator's growth would be timed
        return lambda chosen: self._time(arguments[chosen])

    def _time(self, laps: Sequence[Sequence[tuple[Arrays, dict[str, Any]]]]) -> list[float]:
        lead_in = 1 if self.shape.hidden else LEAD_IN_CALLS  # a head's call is long
        self._wait()
        # Events mark the laps, because waiting between them would drain the queue that a training loop keeps full.
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(laps) + 1)] if self.on_gpu else []
        clock, ends = [], []
        for index, lap in enumerate([[(self.inputs, self.arrays)] * lead_in, *laps]):
            for inputs, arrays in lap:
                self.step(inputs, arrays)
                clock.append(time.perf_counter())
            ends.append(clock[-1])
            if events:
                events[index].record()
        self._wait()
        self.notes["host_ms"] = 1e3 * statistics.median(np.diff(clock[lead_in - 1 :][:10]).tolist())
        seconds = [a.elapsed_time(b) / 1e3 for a, b in pairwise(events)] or np.diff(ends).tolist()
        return [each / len(lap) for each, lap in zip(seconds, laps, strict=True)]


class Framework:
    def __init__(self) -> None:
        self.on_gpu = torch.cuda.is_available()
        self.place = torch.device("cuda" if self.on_gpu else "cpu")
        self.device = torch.cuda.get_device_name() if self.on_gpu else "CPU"
        self.versions = {"torch": str(torch.__version__)}

    def rehearsal_shape(self, shape: Shape, call: Call) -> Shape:
        # torch.compile specialises on the batch size, and Triton kernels do not.
        if call.method in ("compiled", "liger_head"):
            return shape
        return shape._replace(prompts=1, samples=min(shape.samples, 4))

    def end_rehearsal(self) -> None:
        pass

    def release(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def upload(self, value: np.ndarray) -> Tensor:
        return torch.tensor(value, dtype=torch.float32 if value.dtype.kind == "f" else None, device=self.place)

    def download(self, value: Tensor) -> np.ndarray:
        return value.detach().cpu().double().numpy()

    def random(self, shape: tuple[int, ...], dtype: str, std: float, seed: int, around: Tensor | None = None) -> Tensor:
        generator = torch.Generator(self.place).manual_seed(seed)
        values = torch.empty(shape, dtype=getattr(torch, dtype), device=self.place)
        values.normal_(0, std, generator=generator)
        return values if around is None else values.add_(around)

    def add_spare_row(self, logits: Tensor) -> Tensor:
        return torch.cat([logits, logits[:, :1]], 1)

    def score(self, inputs: Arrays, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
        scores = [_score((inputs[0][i], *inputs[1:]), sampling, i) for i in range(len(sampling.ids))]
        logps, entropy = (self.download(torch.stack(field)) for field in zip(*scores, strict=True))
        return logps, entropy

    def gradient_error(self, inputs: Arrays, gradients: Arrays, sampling: Sampling, slopes: Arrays) -> float:
        head = [value.detach().requires_grad_() for value in inputs[1:]]
        head_totals = [torch.zeros_like(value, dtype=torch.float32) for value in head]
        squares = torch.zeros(2, device=self.place)
        for i in range(len(sampling.ids)):
            leaves = (inputs[0][i].detach().requires_grad_(), *head)
            scores = _score(leaves, sampling, i)
            want, *parts = torch.autograd.grad(scores, leaves, [slope[i] for slope in slopes])
            squares += _squares(gradients[0][i], want)
            for total, part in zip(head_totals, parts, strict=True):
                total += part
        sums = self.download(torch.stack([squares, *map(_squares, gradients[1:], head_totals)]))
        return float(np.sqrt(sums[:, 0] / sums[:, 1]).max())

    def program(self, shape: Shape, call: Call, inputs: Arrays, arrays: dict[str, Tensor]) -> Program:
        return Program(shape, call, inputs, arrays)
