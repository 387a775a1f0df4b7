"""Running, checking and timing in JAX. A rehearsal only compiles, on shapes without data."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import gcd
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from contenders import common, head_shard
from harness.framework import Array, Arrays, Contender, Sampling
from workloads.cases import OURS, UNITS, Call, Shape

CHUNK_ROWS = 2048
BYTES_IN_FLIGHT = 8 * 2**30
# The matmuls over the full logits go to cuBLAS, as in PyTorch; trying XLA's own on them takes minutes.
LIBRARY_MATMULS = {"xla_gpu_enable_triton_gemm": False}
UNTUNED = {**LIBRARY_MATMULS, "xla_gpu_autotune_level": 0}


def _logps(logits: Array, ids: Array) -> Array:
    chosen = jnp.take_along_axis(logits, ids[..., None], -1)[..., 0]
    return chosen.astype(jnp.float32) - jax.nn.logsumexp(logits.astype(jnp.float32), -1)


def _chunked_logps(hidden: Array, weight: Array, ids: Array) -> Array:
    rows = gcd(ids.size, CHUNK_ROWS)
    chunks = (hidden.reshape(-1, rows, hidden.shape[-1]), ids.reshape(-1, rows))
    one_chunk = jax.checkpoint(lambda chunk: _logps(chunk[0] @ weight.T, chunk[1]), prevent_cse=False)
    return jax.lax.map(one_chunk, chunks).reshape(ids.shape)


def _copy(inputs: Arrays, arrays: dict[str, Array]) -> tuple[Arrays, Arrays]:
    return (jnp.copy(inputs[0]),), ()


def _matmul(inputs: Arrays, arrays: dict[str, Array]) -> tuple[Arrays, Arrays]:
    return (inputs[0].reshape(-1, inputs[0].shape[-1]) @ inputs[1].T,), ()


def _matmuls(inputs: Arrays, arrays: dict[str, Array]) -> tuple[Arrays, Arrays]:
    hidden, weight = inputs[0].reshape(-1, inputs[0].shape[-1]), inputs[1]
    logits = jax.lax.optimization_barrier(hidden @ weight.T)
    return (logits @ weight, jnp.einsum("nv,nh->vh", logits, hidden)), ()


def _step(shape: Shape, call: Call, notes: dict[str, Any]) -> Contender:
    if call.method in UNITS:
        return _copy if call.method == "copy" else _matmuls if call.backward else _matmul
    if call.method == "shard":
        return common.shard_step("grpo_jax", shape, call, notes)
    if call.method == "head_shard":
        return head_shard.step_of("grpo_jax", shape, call, notes)
    if call.method in ("plain", "chunked"):
        contender = common.plain(jnp, call, _logps if call.method == "plain" else _chunked_logps)
    elif call.method == "token_logps":
        contender = common.through_logps("grpo_jax", jnp, shape, call)
    else:
        contender = common.ours("grpo_jax", shape, call, notes)

    def step(inputs: Arrays, a: dict[str, Array]) -> tuple[Arrays, Arrays]:
        if not call.backward:
            return contender(inputs, a), ()
        trained = inputs[:1] if call.frozen else inputs
        outputs, pull_back = jax.vjp(lambda *own: contender((*own, *inputs[len(own) :]), a), *trained)
        return outputs, pull_back((a["by_ratio"], a["by_kl"]) if call.ratio_kl else (jnp.float32(1),))

    return step


def _random(shape: tuple[int, ...], dtype: str, std: Array, seed: Array, around: Array | None) -> Array:
    def draw(size: tuple[int, ...], key: Array, centre: Array | None) -> Array:
        values = std * jax.random.normal(key, size)
        return (values if centre is None else values + centre).astype(dtype)

    key = jax.random.key(seed)
    if len(shape) < 3:
        return draw(shape, key, around)
    return jax.lax.map(lambda each: draw(shape[1:], *each), (jax.random.split(key, shape[0]), around))


def _add_spare_row(logits: Array) -> Array:
    return jnp.concatenate([logits, logits[:, :1]], 1)


def _score(inputs: Arrays, sampling: Sampling) -> tuple[Array, Array]:
    """Of one sequence."""
    ids, divisors, places = sampling
    logits = inputs[0][: len(ids)] if len(inputs) == 1 else inputs[0] @ inputs[1].T
    # Barriers keep a rounding to 16 bits, which XLA may otherwise drop.
    z = jax.lax.optimization_barrier(logits).astype(jnp.float32) / divisors[:, None]
    kept = True if places is None else jnp.zeros(z.size, bool).at[places].set(True).reshape(z.shape)
    logps = jax.nn.log_softmax(jnp.where(kept, z, -jnp.inf))
    return jnp.take_along_axis(logps, ids[:, None], -1)[:, 0], -(jnp.exp(logps) * jnp.where(kept, logps, 0)).sum(-1)


def _scores(inputs: Arrays, sampling: Sampling) -> tuple[Array, Array]:
    return jax.lax.map(lambda each: _score((each[0], *inputs[1:]), each[1]), (inputs[0], sampling))


def _squares(got: Array, want: Array) -> Array:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.stack([jnp.square(got - want).sum(), jnp.square(want).sum()])


def _gradient_error(inputs: Arrays, gradients: Arrays, sampling: Sampling, slopes: Arrays) -> Array:
    def one_sequence(head_totals: list[Array], each: Arrays) -> tuple[list[Array], Array]:
        rows, got, own_sampling, own_slopes = each
        _, pull_back = jax.vjp(lambda *leaves: _score(leaves, own_sampling), rows, *inputs[1:])
        want, *parts = jax.lax.optimization_barrier(pull_back(own_slopes))
        return list(map(jnp.add, head_totals, parts)), _squares(got, want)

    zeros = [jnp.zeros(value.shape, jnp.float32) for value in inputs[1:]]
    head_totals, squares = jax.lax.scan(one_sequence, zeros, (inputs[0], gradients[0], sampling, slopes))
    sums = jnp.stack([squares.sum(0), *map(_squares, gradients[1:], head_totals)])
    return jnp.sqrt(sums[:, 0] / sums[:, 1]).max()


class Executable:
    """A function lowered for given shapes, and compiled when it is first needed."""

    def __init__(self, function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> None:
        self.lowered, self.options = jax.jit(function).lower(*arguments), options
        self._compiled: Any = None

    def compiled(self) -> Any:
        if self._compiled is None:
            self._compiled = self.lowered.compile(self.options)
        return self._compiled

    def output_shapes(self) -> Any:
        return jax.tree.map(lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype), self.lowered.out_info)


class Program:
    def __init__(self, executable: Executable, arguments: Any, notes: dict[str, Any], rehearsing: bool) -> None:
        self.executable, self.arguments, self.notes, self.rehearsing = (
            executable,
            arguments,
            notes,
            rehearsing,
        )

    def run(self) -> tuple[Arrays, Arrays]:
        return self.executable.output_shapes() if self.rehearsing else self.executable.compiled()(*self.arguments)

    def extra_bytes(self) -> int:
        memory = self.executable.compiled().memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes

    def seconds_per_call(self, calls: int) -> float:
        # Each queued call owns its outputs, so the queue is bounded. Two calls keep the device busy.
        depth = min(max(BYTES_IN_FLIGHT // self.extra_bytes(), 2), 16)
        compiled, in_flight = self.executable.compiled(), deque[Any]()
        start = time.perf_counter()
        for _ in range(calls):
            if len(in_flight) == depth:
                in_flight.popleft()[0][0].block_until_ready()
            in_flight.append(compiled(*self.arguments))
        jax.block_until_ready(in_flight[-1])
        return (time.perf_counter() - start) / calls

    def seconds_after_lead_in(self, calls: int) -> float:
        # The lead-in is waited for: a call with a loop holds the host, so no later moment marks where it ended.
        self.seconds_per_call(1)
        return self.seconds_per_call(calls)


class Framework:
    def __init__(self) -> None:
        self.on_gpu = jax.default_backend() == "gpu"
        self.device = jax.devices()[0].device_kind if self.on_gpu else jax.default_backend().upper()
        self.versions = {"jax": jax.__version__}
        self.rehearsing = True
        self.helpers: dict[Any, Executable] = {}
        self.programs: dict[tuple[Shape, Call], tuple[Executable, dict[str, Any]]] = {}

    def rehearsal_shape(self, shape: Shape, call: Call) -> Shape:
        return shape

    def end_rehearsal(self) -> None:
        self.rehearsing = False
        with ThreadPoolExecutor() as pool:
            for executable, _ in self.programs.values():
                pool.submit(executable.compiled)  # a failure comes again in its own row

    def release(self) -> None:
        pass

    def _helper(self, function: Callable[..., Any], *arguments: Any, static: tuple[Any, ...] = ()) -> Any:
        key = (function, static, str(jax.tree.map(lambda x: (x.shape, x.dtype.name), arguments)))
        if key not in self.helpers:
            self.helpers[key] = Executable(partial(function, *static), arguments, UNTUNED)
        compiled = self.helpers[key].compiled()
        return self.helpers[key].output_shapes() if self.rehearsing else compiled(*arguments)

    def upload(self, value: np.ndarray) -> Array:
        value = value.astype({"f": np.float32, "i": np.int32, "b": np.bool_}[value.dtype.kind])
        return jax.ShapeDtypeStruct(value.shape, value.dtype) if self.rehearsing else jax.device_put(value)

    def download(self, value: Array) -> np.ndarray:
        return np.zeros(value.shape) if self.rehearsing else np.asarray(value, np.float64)

    def random(self, shape: tuple[int, ...], dtype: str, std: float, seed: int, around: Array = None) -> Array:
        return self._helper(_random, np.float32(std), np.int32(seed), around, static=(shape, dtype))

    def add_spare_row(self, logits: Array) -> Array:
        return self._helper(_add_spare_row, logits)

    def score(self, inputs: Arrays, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
        logps, entropy = self._helper(_scores, inputs, sampling)
        return self.download(logps), self.download(entropy)

    def gradient_error(self, inputs: Arrays, gradients: Arrays, sampling: Sampling, slopes: Arrays) -> float:
        error = self._helper(_gradient_error, inputs, gradients, sampling, slopes)
        return float(self.download(error))

    def program(self, shape: Shape, call: Call, inputs: Arrays, arrays: dict[str, Array]) -> Program:
        if (shape, call) not in self.programs:
            notes: dict[str, Any] = {}
            options = LIBRARY_MATMULS if call.method in ("matmuls", "full_logits") else {}
            self.programs[shape, call] = (
                Executable(_step(shape, call, notes), (inputs, arrays), options),
                notes,
            )
        executable, notes = self.programs[shape, call]
        # XLA tunes its own large kernels by timing them, so those wait until the device is ours alone.
        if call.method in (OURS, "shard", "copy") and not shape.hidden:
            executable.compiled()
        program = Program(executable, (inputs, arrays), dict(notes), self.rehearsing)
        if call.method == "copy" and not self.rehearsing:
            address = program.run()[0][0].unsafe_buffer_pointer()
            if address == inputs[0].unsafe_buffer_pointer():
                raise RuntimeError("The copy returned its input.")
        return program
