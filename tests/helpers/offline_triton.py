"""As a script: compiles the Triton kernels for a GPU that is not there, runs nothing, and prints a report."""

import dataclasses
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import grpo_torch
from grpo_torch.kernels import BACKENDS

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


def _with_addresses(x):
    if isinstance(x, tuple):
        return tuple(map(_with_addresses, x))
    return x.data_ptr() if isinstance(x, torch.Tensor) else x


def compile_only(target):
    """Returns what collects each distinct compiled kernel, and each launch of a kept one. Lasts as long as the process.

    Each such launch must be the one that Triton's own dispatch would make.
    """
    torch.version.hip = "7.0" if TARGETS[target].backend == "hip" else None  # read when the kernels are imported
    from grpo_torch.kernels.triton import launch

    compiled, shortcuts, run, launch_kernel = {}, [], JITFunction.run, launch.Launcher.launch

    def warm_up(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[id(kernel)] = kernel
        return SimpleNamespace(function=kernel, packed_metadata="metadata", run=lambda *call: shortcuts.append(call))

    def checked(self, programs, like, *arguments):
        before = len(shortcuts)
        arguments = [launch._dense(x) if place in self.kernel.dense else x for place, x in enumerate(arguments)]
        launch_kernel(self, programs, like, *arguments)
        if len(shortcuts) > before:
            own, values = self.dispatch(programs, arguments).function, map(_with_addresses, arguments)
            assert shortcuts[-1] == (programs, 1, 1, 0, own, "metadata", None, None, None, *values, *self.constants)

    triton.runtime.driver.set_active(_Driver(TARGETS[target]))
    JITFunction.run, launch.Launcher.launch = warm_up, checked
    BACKENDS.rows[0] = dataclasses.replace(BACKENDS.rows[0], obstacle=lambda device: None)
    return compiled, shortcuts


def step(function, shape, dtype=torch.bfloat16, **options):
    logits = torch.zeros(shape, dtype=dtype, requires_grad=True)
    # Slices, so that the small tensors' alignment varies with the shape, as a micro-batch's does.
    ids = torch.zeros(shape[0] + 1, shape[1], dtype=torch.int64)[1:]
    logps = torch.zeros(shape[0] + 1, shape[1])[1:]
    given = {"samples_per_prompt": shape[0], "beta": 0.1, "backend": "triton", **options}
    function(logits, logits, ids, logps, logps[:, 0], ids == 0, **given).loss.backward()


def main(target):
    compiled, shortcuts = compile_only(target)
    step(grpo_torch.grpo_loss, (2, 2, 151936), single_pass=True)
    step(grpo_torch.distributed_grpo_loss, (2, 2, 151936))
    wide = [kernel for kernel in compiled.values() if kernel.name.startswith(("row", "single", "tile"))]
    narrow = [kernel.name for kernel in wide if ".v4.b32" not in kernel.asm.get("ptx", "")]
    step(grpo_torch.grpo_loss, (2, 2, 50257), torch.float16, softcap=30.0, vocab_size=7, ratio_level="sequence")
    hidden, ids = torch.zeros(2, 2, 37, requires_grad=True), torch.zeros(2, 2, dtype=torch.int64)
    sum(grpo_torch.ratio_kl(hidden, hidden, ids, backend="triton")).sum().backward()
    options = {"surrogate": "sapo", "normalizer": "per_sequence_then_mean", "backend": "triton"}
    grpo_torch.linear_grpo_loss(hidden, torch.eye(37), action_ids=ids, advantages=ids + 1, **options).loss.backward()
    grpo_torch.grpo_loss_from_logps(torch.zeros(4), advantages=ids[0], cu_seqlens=[0, 1, 4], **options)
    if target == "sm90":
        states, weight = (torch.zeros(*shape, 256, dtype=torch.bfloat16) for shape in ((2, 2), (300,)))
        for more in ({}, {"logits_dtype": torch.float32, "entropy_coef": 0.1, "bias": weight[:, 0]}):
            given = {"action_ids": ids, "advantages": ids + 1, **options, **more}
            grpo_torch.linear_grpo_loss(states.requires_grad_(), weight, **given).loss.backward()
        more = {"temperature": ids + 1, "num_vocab_tiles": 2, "backend": "triton"}
        grpo_torch.linear_token_logps(states.detach(), weight, ids, ids == 0, **more)
    states, weight = (torch.zeros(*shape, 1536, dtype=torch.bfloat16, requires_grad=True) for shape in ((2, 2), (9,)))
    given = {**options, "support_ids": ids.new_zeros(256), "support_offsets": range(5), "check": False}
    given = {**given, "surrogate": lambda logp, *_: logp}
    grpo_torch.linear_grpo_loss(states, weight, action_ids=ids, advantages=ids, **given).loss.backward()
    step(grpo_torch.grpo_loss, (2, 2, 37), torch.float32, support_ids=ids[..., None])
    gathers = [kernel for kernel in compiled.values() if kernel.name.startswith(("dots", "run_sums", "weighted_sums"))]
    narrow += [kernel.name for kernel in gathers if "ld.global.b16" in kernel.asm.get("ptx", "")]

    counts = []
    for sequences, length, x in ((2, 3, 0.0), (16, 1, 1.0), (3, 32, 0.37)) if target == "sm90" else ():
        for single_pass in (False, True):
            schedule = {"beta": x, "clip_eps": x, "entropy_coef": x, "denominator": 1 + sequences * length}
            schedule["temperature"] = 1 + x
            step(grpo_torch.grpo_loss, (sequences, length, 37), torch.float32, single_pass=single_pass, **schedule)
        counts.append((len(compiled), len(shortcuts)))
    kernels = [kernel for kernel in compiled.values() if kernel.kernel]
    report = {
        "kernels": [kernel.name for kernel in kernels],
        "most_threads": max(kernel.metadata.num_warps for kernel in kernels) * TARGETS[target].warp_size,
        "narrow": narrow,
        # The assembler waits after every matmul instruction if it cannot tell that the accumulators are left alone.
        "serialised": [k.asm["sass"].count("gsb0, 0x1") == 0 for k in kernels if k.name == "fused_matmul_kernel"],
        "compiled_by_a_schedule": counts[-1][0] - counts[0][0] if counts else None,
        "shortcuts_of_a_new_shape": counts[-1][1] - counts[-2][1] if counts else None,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
