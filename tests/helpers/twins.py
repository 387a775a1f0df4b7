"""One interface, in NumPy arrays, to all four backends."""

import dataclasses
import gc
import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import grpo_jax
import grpo_torch
from grpo_jax.kernels import pallas_obstacle
from grpo_torch.kernels import triton_obstacle

TORCH_BACKENDS, JAX_BACKENDS = ["native", "triton"], ["xla", "pallas"]
BACKENDS = TORCH_BACKENDS + JAX_BACKENDS
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BFLOAT16 = ml_dtypes.bfloat16


def require(backend):
    """Skips where a tuned backend cannot run, unless GRPO_REQUIRE_KERNELS says that it must."""
    reason = None
    if backend in ("triton", "pallas"):
        reason = triton_obstacle(DEVICE) if backend == "triton" else pallas_obstacle(jax.default_backend())
    if reason:
        (pytest.fail if os.environ.get("GRPO_REQUIRE_KERNELS") else pytest.skip)(reason)


def pretend_a_gpu(monkeypatch):
    """Makes JAX's calls trace the kernels as a GPU runs them, and not the interpreter."""
    load = grpo_jax.kernels.BACKENDS.load
    monkeypatch.setattr(grpo_jax.kernels.BACKENDS, "load", lambda name, platform: load(name, "gpu"))


def capturing(graph):
    """JAX shares this process. Neither its threads nor the freeing of its arrays may disturb a capture."""
    gc.collect()
    return torch.cuda.graph(graph, capture_error_mode="thread_local")


def tensor(x):
    if not isinstance(x, np.ndarray):
        return x
    if x.dtype == BFLOAT16:
        return torch.tensor(x.astype(np.float32), device=DEVICE).bfloat16()
    return torch.tensor(x.copy(), device=DEVICE)


def numpy(x):
    if isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        return x.float().numpy().astype(BFLOAT16) if x.dtype == torch.bfloat16 else x.numpy()
    return np.asarray(x) if isinstance(x, jax.Array) else x


def fields(result, **more):
    values = {field.name: numpy(getattr(result, field.name)) for field in dataclasses.fields(result)}
    return SimpleNamespace(**values, **more)


def step(twin, given, function=grpo_torch.grpo_loss):
    """A PyTorch loss of tensors as they are, and its gradient."""
    logits = given["policy_logits"].requires_grad_()
    result = function(**given, backend=twin.backend)
    return fields(result, grad=numpy(torch.autograd.grad(result.loss, logits)[0]))


class Twin:
    def __init__(self, backend):
        self.backend, self.is_torch = backend, backend in TORCH_BACKENDS
        self.package = grpo_torch if self.is_torch else grpo_jax

    @property
    def kernels(self):
        return self.package.kernels.BACKENDS.load(self.backend, DEVICE if self.is_torch else jax.default_backend())

    def array(self, x):
        if isinstance(x, dict):
            return self.convert(x)
        if self.is_torch:
            return tensor(x)
        return jnp.asarray(x) if isinstance(x, np.ndarray) else x

    def convert(self, arguments):
        return {name: self.array(value) for name, value in arguments.items()}

    def call(self, name, **arguments):
        if name != "group_advantages":
            arguments.setdefault("backend", self.backend)
        return getattr(self.package, name)(**self.convert(arguments))

    def values(self, name, **arguments):
        return jax.tree.map(numpy, self.call(name, **arguments))

    def pull(self, name, wrt, seeds, pick=lambda outputs: outputs, **arguments):
        """A function's outputs, and the gradients in the arguments `wrt` of Σ pick(outputs)·seeds."""
        seeds = [self.array(np.asarray(seed, np.float32)) for seed in seeds]
        leaves = {key: self.array(arguments.pop(key)) for key in wrt}

        def run(leaves):
            outputs = self.call(name, **leaves, **arguments)
            return jax.tree.leaves(pick(outputs)), outputs

        if self.is_torch:
            picked, outputs = run({key: leaf.requires_grad_() for key, leaf in leaves.items()})
            return outputs, [numpy(g) for g in torch.autograd.grad(picked, list(leaves.values()), seeds)]
        _, pullback, outputs = jax.vjp(run, leaves, has_aux=True)
        (gradients,) = pullback(seeds)
        return outputs, [numpy(gradients[key]) for key in wrt]

    def loss(self, name="grpo_loss", wrt=("policy_logits",), upstream=1.0, **arguments):
        """A result's fields, with `grads` and the first of them as `grad`."""
        result, grads = self.pull(name, wrt, [upstream], lambda result: result.loss, **arguments)
        return fields(result, grads=grads, grad=grads[0])

    def rounding(self, dtype):
        """The bound on a gradient's relative error. Triton's interpreter truncates to bfloat16."""
        truncates = self.backend == "triton" and DEVICE.type == "cpu"
        return {"float32": 2e-5, "float16": 2**-11, "bfloat16": 2**-7 if truncates else 2**-8}[np.dtype(dtype).name]
