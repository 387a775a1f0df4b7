"""As a script: compiles the Triton kernels for a GPU that is not there, runs nothing, and prints a report.

python offline_triton.py <target> <report> [a version for Triton to claim]
"""

import dataclasses
import itertools
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.tools.disasm import get_sass

import grpo_torch
from grpo_jax.semantics.kernels.head import Gathered, Hold, Linear
from grpo_jax.semantics.records import Backward, RowStats, Slopes, Softmax
from grpo_torch.kernels import BACKENDS

TARGETS = {"sm90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}
TARGETS |= {"sm86": GPUTarget("cuda", 86, 32)}
SHARED_BYTES = {"sm90": 227 * 1024, "sm86": 99 * 1024, "gfx942": 64 * 1024}


def _with_addresses(x):
    if isinstance(x, tuple):
        return tuple(map(_with_addresses, x))
    return x.data_ptr() if isinstance(x, torch.Tensor) else x


class Driver:
    """Stands in for a GPU's driver, below all of Triton's own code, which refuses a kernel that the GPU cannot hold."""

    def __init__(self, target):
        self.target, self.kernels, self.launches, self.utils = target, [], [], self
        torch.version.hip = "7.0" if target == "gfx942" else None  # read when the kernels are imported
        triton.runtime.driver.set_active(self)
        triton.knobs.runtime.kernel_load_start_hook.add(self.note)
        triton.knobs.runtime.jit_post_compile_hook = lambda **_: None  # as vLLM sets one for its whole process
        BACKENDS.rows[0] = dataclasses.replace(BACKENDS.rows[0], obstacle=lambda device: None)

    def note(self, module, function, name, files, hash):
        def text(suffix):
            return "".join(Path(path).read_text() for file, path in files.items() if file.endswith(suffix))

        self.kernels.append(SimpleNamespace(name=name, ttir=text(".ttir"), ttgir=text(".ttgir"), ptx=text(".ptx")))

    def get_current_target(self):
        return TARGETS[self.target]

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 7

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES[self.target]}

    def load_binary(self, name, binary, shared, device):
        self.kernels[-1].binary, self.kernels[-1].shared = binary, shared
        return "module", self.kernels[-1], 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, kernel, metadata, for_hooks, on_entry, on_exit, *arguments):
            call = x, y, z, stream, id(kernel), metadata, _with_addresses(arguments)
            self.launches.append(SimpleNamespace(kernel=kernel, call=call, direct=on_entry is None))

        return launch

    def check_direct_launches(self):
        """From here on, each must be the launch that Triton itself would make."""
        from grpo_torch.kernels.triton.launch import Launcher

        launch = Launcher.launch

        def checked(launcher, programs, like, *arguments):
            before = len(self.launches)
            launch(launcher, programs, like, *arguments)
            if len(self.launches) > before and (ours := self.launches[-1]).direct and not hasattr(ours, "own"):
                launcher.dispatch(programs, arguments)
                ours.own = self.launches.pop()
                assert ours.call == ours.own.call and not ours.own.direct

        Launcher.launch = checked


def step(function, shape, dtype=torch.bfloat16, **options):
    logits = torch.zeros(shape, dtype=dtype, requires_grad=True)
    # Slices, so that the small tensors' alignment varies with the shape, as a micro-batch's does.
    ids = torch.zeros(shape[0] + 1, shape[1], dtype=torch.int64)[1:]
    logps = torch.zeros(shape[0] + 1, shape[1])[1:]
    given = {"samples_per_prompt": shape[0], "beta": 0.1, "backend": "triton", **options}
    function(logits, logits, ids, logps, logps[:, 0], ids == 0, **given).loss.backward()


def every_kernel(driver):
    driver.check_direct_launches()
    # No kernel runs, so these stand in for the tokens' indices and counts.
    torch.Tensor.new_empty, torch.Tensor.tolist = torch.Tensor.new_zeros, lambda counts: [4, 0][: len(counts)]
    target, compiled = driver.target, driver.kernels
    step(grpo_torch.grpo_loss, (2, 2, 151936), single_pass=True)
    step(grpo_torch.distributed_grpo_loss, (2, 2, 151936))
    step(grpo_torch.grpo_loss, (2, 2, 151936), kl_estimator="exact")
    wide = [kernel for kernel in compiled if kernel.name.startswith(("row", "single", "tile", "pair"))]
    narrow = [kernel.name for kernel in wide if ".v4.b32" not in kernel.ptx]
    # Only a load of 16 bytes, and only in a loop that the compiler has pipelined, becomes this instruction.
    narrow += [kernel.name for kernel in wide if kernel.name.startswith("pair") and "cp.async.cg" not in kernel.ptx]
    step(grpo_torch.grpo_loss, (2, 2, 50257), torch.float16, softcap=30.0, vocab_size=7, ratio_level="sequence")
    hidden, ids = torch.zeros(2, 2, 37, requires_grad=True), torch.zeros(2, 2, dtype=torch.int64)
    sum(grpo_torch.ratio_kl(hidden, hidden, ids, backend="triton")).sum().backward()
    further = {"surrogate": lambda *_, score_logps: score_logps.sum(), "score_ids": ids[..., None], "softcap": 30.0}
    step(grpo_torch.distributed_grpo_loss, (2, 2, 37), kl_estimator="exact_forward", num_vocab_tiles=1, **further)
    options = {"surrogate": "sapo", "normalizer": "per_sequence_then_mean", "backend": "triton"}
    grpo_torch.linear_grpo_loss(hidden, torch.eye(37), action_ids=ids, advantages=ids + 1, **options).loss.backward()
    grpo_torch.linear_token_logps(hidden, torch.eye(37), ids, backend="triton").sum().backward()
    grpo_torch.grpo_loss_from_logps(torch.zeros(4), advantages=ids[0], cu_seqlens=[0, 1, 4], **options)
    if target == "sm90":
        states, weight = (torch.zeros(*shape, 256, dtype=torch.bfloat16) for shape in ((2, 2), (300,)))
        with_logits = {"logits_dtype": torch.float32, "entropy_coef": 0.1, "bias": weight[:, 0]}
        for more in ({}, {**with_logits, "chunk_tokens": 3}, {"single_pass": False, "chunk_tokens": 3}):
            given = {"action_ids": ids, "advantages": ids + 1, **options, **more}
            grpo_torch.linear_grpo_loss(states.requires_grad_(), weight.requires_grad_(), **given).loss.backward()
        more = {"temperature": ids + 1, "num_vocab_tiles": 2, "backend": "triton"}
        grpo_torch.linear_token_logps(states.detach(), weight.detach(), ids, ids == 0, **more)
    states, weight = (torch.zeros(*shape, 1536, dtype=torch.bfloat16, requires_grad=True) for shape in ((2, 2), (9,)))
    given = {**options, "support_ids": ids.new_zeros(256), "support_offsets": range(5), "check": False}
    given = {**given, "surrogate": lambda logp, *_: logp}
    for table in (weight, weight.float()):
        grpo_torch.linear_grpo_loss(states, table, action_ids=ids, advantages=ids, **given).loss.backward()
    step(grpo_torch.grpo_loss, (2, 2, 37), torch.float32, support_ids=ids[..., None])
    gathers = [kernel for kernel in compiled if kernel.name.startswith(("dots", "run_sums", "weighted_sums"))]
    narrow += [kernel.name for kernel in gathers if "ld.global.b16" in kernel.ptx]

    counts = []
    for sequences, length, x in ((2, 3, 0.0), (16, 1, 1.0), (3, 32, 0.37)) if target == "sm90" else ():
        for single_pass in (False, True):
            schedule = {"beta": x, "clip_eps": x, "entropy_coef": x, "denominator": 1 + sequences * length}
            schedule["temperature"] = 1 + x
            step(grpo_torch.grpo_loss, (sequences, length, 37), torch.float32, single_pass=single_pass, **schedule)
        counts.append((len(compiled), sum(launch.direct for launch in driver.launches)))
    return {
        "kernels": [kernel.name for kernel in compiled],
        "narrow": narrow,
        "compiled_by_a_schedule": counts[-1][0] - counts[0][0] if counts else None,
        "direct_launches_of_a_new_shape": counts[-1][1] - counts[-2][1] if counts else None,
    }


def fused_variants(driver):
    """What the kernel holds, and in which dtype, with none and with all of the options that add to its epilogue."""
    from grpo_torch.kernels.triton.fused_matmul import gradient, multiply

    states, weight = (torch.zeros(rows, 1536, dtype=torch.bfloat16) for rows in (4, 1000))
    ids, values = torch.zeros(1, 4, dtype=torch.int64), torch.ones(1, 4)
    for hold, rounded, everything in itertools.product((*get_args(Hold), "gradient"), (False, True), (False, True)):
        head, filled, softmax, slopes = Linear(states, weight, None), 4, Softmax(None, 1000), Slopes(values, None)
        rows = Gathered(states, ids, values if everything else 1.0, values[0] if hold == "exponentials" else None)
        if everything:
            head = head._replace(bias=weight[:, 0].to(torch.bfloat16 if rounded else torch.float32))
            filled, softmax, slopes = ids[0, :1].int(), Softmax(30.0, 999, entropy=True), Slopes(*[values] * 4)
        if hold == "gradient":
            gradient(head, Backward(rows.batch, RowStats(*[values] * 4), slopes), softmax, 0, rounded)
        else:
            multiply(head, rows, filled, softmax, rounded, hold)
    kernels = [kernel for kernel in driver.kernels if kernel.name.startswith("fused_")]
    return {
        "shared_bytes": [kernel.shared for kernel in kernels],
        # The assembler waits after every matmul instruction if it cannot tell that the accumulators are left alone.
        "serialised": ["gsb0, 0x1" not in get_sass(kernel.binary) for kernel in kernels],
    }


def gradient_schedules(driver):
    """Each kernel's wide loads (L) and spills (S) in order, with the exponentials (e) that come between them."""
    step(grpo_torch.grpo_loss, (2, 2, 151936))
    step(grpo_torch.grpo_loss, (2, 2, 151936), torch.float16)
    step(grpo_torch.grpo_loss, (2, 2, 151936), softcap=30.0)
    letters = {"LDG.E.EF.128": "L", "MUFU.EX2": "e", "STL": "S"}
    listings = [get_sass(kernel.binary) for kernel in driver.kernels if kernel.name == "row_gradient_kernel"]
    return ["".join(map(letters.get, re.findall("|".join(letters), text))).strip("e") for text in listings]


def attention_variants(driver):
    """The widest heads of each tiling, which must fit shared memory. Then other trees, which must compile nothing."""
    driver.check_direct_launches()

    def attend(tokens, width, value_width, **options):
        tree = grpo_torch.token_tree(torch.arange(tokens).view(2, -1))
        shapes = (4, width), (2, width), (2, value_width)
        operands = [torch.zeros(tokens, *shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        grpo_torch.tree_attention(*operands, tree, backend="triton", **options).sum().backward()

    attend(6, 128, 128)
    plain = [kernel for kernel in driver.kernels if not kernel.name.startswith("add_parts")]
    attend(6, 256, 256, window=3, softcap=5.0, sinks=torch.zeros(4))
    windowed = next(kernel for kernel in reversed(driver.kernels) if kernel.name == "key_gradient_kernel")
    if driver.target == "sm90":
        attend(6, 192, 128)
        attend(6, 64, 64)
    before = len(driver.kernels)
    attend(1024, 128, 128, scale=0.5)
    attend(2, 256, 256, window=16, softcap=1.0, sinks=torch.zeros(4))
    return {
        "kernels": [kernel.name for kernel in plain],
        "counters_of_branches": re.search(r"scf\.while .* : \((.*)\) ->", windowed.ttgir)[1].count("i32"),
        "compiled_by_a_new_tree": len(driver.kernels) - before,
        "copies": [sorted({*re.findall(r"cp\.async\.(?:bulk\.tensor|cg)", kernel.ptx)}) for kernel in plain],
    }


def small_then_large(driver):
    """On ROCm, Triton addresses a tensor under 2 GiB with 32 bits. The large one's pages are never touched."""
    from grpo_torch.kernels.triton.scale import scaled

    for size in (8, 8, 2**29 + 8):
        gradient = torch.empty(size)
        scaled(gradient, torch.ones(()), gradient)
    return {
        "direct": [launch.direct for launch in driver.launches],
        "pointers_of_32_bits": [launch.kernel.ttir.count("tt.pointer_range") for launch in driver.launches],
    }


if __name__ == "__main__":
    target, report, *version = sys.argv[1:]
    if version:
        (triton.__version__,) = version
    print(json.dumps(globals()[report](Driver(target))))
