"""Makes Triton launches compile for a GPU that is not there, and run nothing."""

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
