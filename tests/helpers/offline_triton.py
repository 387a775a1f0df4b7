"""As a script: compiles the Triton kernels for a GPU that is not there, runs nothing, and prints a report."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import grpo_torch.kernels
from grpo_torch.kernels import device

TARGETS = {"sm90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


class _Driver:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(target):
    """Returns the dictionary that collects each distinct compiled kernel. Lasts as long as the process."""
    compiled, run = {}, JITFunction.run

    def warm_up(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[id(kernel)] = kernel

    triton.runtime.driver.set_active(_Driver(TARGETS[target]))
    JITFunction.run = warm_up
    grpo_torch.kernels.triton_obstacle = lambda device: None
    device.warp_size = lambda: TARGETS[target].warp_size
    return compiled


def step(function, shape, dtype=torch.bfloat16, **options):
    logits = torch.zeros(shape, dtype=dtype, requires_grad=True)
    # Slices, so that the small tensors' alignment varies with the shape, as a micro-batch's does.
    ids = torch.zeros(shape[0] + 1, shape[1], dtype=torch.int64)[1:]
    logps = torch.zeros(shape[0] + 1, shape[1])[1:]
    given = {"samples_per_prompt": shape[0], "beta": 0.1, "backend": "triton", **options}
    function(logits, logits, ids, logps, logps[:, 0], ids == 0, **given).loss.backward()


def main(target):
    compiled = compile_only(target)
    step(grpo_torch.grpo_loss, (2, 2, 151936), single_pass=True)
    step(grpo_torch.distributed_grpo_loss, (2, 2, 151936))
    wide = [kernel for kernel in compiled.values() if kernel.name.startswith(("row", "single", "tile"))]
    narrow = [kernel.name for kernel in wide if ".v4.b32" not in kernel.asm.get("ptx", "")]
    step(grpo_torch.grpo_loss, (2, 2, 50257), torch.float16, softcap=30.0, vocab_size=7, ratio_level="sequence")
    hidden, ids = torch.zeros(2, 2, 37, requires_grad=True), torch.zeros(2, 2, dtype=torch.int64)
    grpo_torch.ratio_kl(hidden, hidden, ids, backend="triton")
    options = {"surrogate": "sapo", "normalizer": "per_sequence_then_mean", "backend": "triton"}
    grpo_torch.linear_grpo_loss(hidden, torch.eye(37), action_ids=ids, advantages=ids, **options).loss.backward()

    counts = []
    for sequences, length, x in ((2, 3, 0.0), (16, 1, 1.0), (3, 32, 0.37)) if target == "sm90" else ():
        for single_pass in (False, True):
            schedule = {"beta": x, "clip_eps": x, "entropy_coef": x, "denominator": 1 + sequences * length}
            step(grpo_torch.grpo_loss, (sequences, length, 37), torch.float32, single_pass=single_pass, **schedule)
        counts.append(len(compiled))
    kernels = [kernel for kernel in compiled.values() if kernel.kernel]
    report = {
        "kernels": [kernel.name for kernel in kernels],
        "most_threads": max(kernel.metadata.num_warps for kernel in kernels) * TARGETS[target].warp_size,
        "narrow": narrow,
        "compiled_by_a_schedule": counts[-1] - counts[0] if counts else None,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
