"""A whole training step (model forward, loss, backward) with each loss: time and peak memory.

    python benchmarks/benchmark_training_step.py --output training_step.json

The model has Qwen2.5-0.5B's shape and random bfloat16 weights, and recomputes each layer in the backward
pass, as TRL does by default. There is no optimizer. Without a GPU it runs a toy shape, which only shows
that the losses agree. The exit status is 1 if one of this library's rows fails or disagrees.
"""

import argparse
import faulthandler
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from workloads.qwen import TOY, Shape, random_model

Row = dict[str, Any]


BETA, CLIP = 0.04, 0.2
TOLERANCE = 0.02  # relative; the peers round to bfloat16 at different points
FLOOR = "model alone, no head or loss"


def make_batch(s: Shape) -> dict[str, np.ndarray]:
    """Completion lengths run evenly from an eighth of the maximum to all of it."""
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.linspace(s.completion // 8, s.completion, s.batch).astype(int))
    old_logps, ref_logps = rng.normal(-np.log(s.vocab), 0.3, (2, s.batch, s.completion)).astype(np.float32)
    return {
        "tokens": rng.integers(s.vocab, size=(s.batch, s.prompt + s.completion)),
        "completion_mask": np.arange(s.completion) < lengths[:, None],
        "advantages": rng.normal(0.5, 1, s.batch).astype(np.float32),  # off centre, so the loss is not near 0
        "old_logps": old_logps,
        "ref_logps": ref_logps,
    }


def median_ms(step: Callable[[], object], repeats: int) -> float:
    """`step` is warm and waits for the device."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def attempt(framework: str, name: str, measure: Callable[[], Row]) -> Row:
    try:
        values = measure()
    except Exception as error:  # one row's failure should not cost the others
        traceback.print_exc()
        values = {"error": f"{type(error).__name__}: {error}"[:300]}
    return {"framework": framework, "name": name, **values}


def torch_losses(model: Any, s: Shape, b: dict[str, Any]) -> dict[str, Callable[[], Callable[[], Any]]]:
    """For each row, a function that imports what it needs and returns the forward pass."""
    ids, mask = b["tokens"][:, s.prompt :].contiguous(), b["attention_mask"][:, s.prompt :].contiguous()
    old, ref, advantages, weight = b["old_logps"], b["ref_logps"], b["advantages"], model.lm_head.weight
    ours = {"completion_mask": mask, "old_logps": old, "ref_logps": ref}
    ours |= {"advantages": advantages, "beta": BETA, "clip_eps": CLIP}

    def hidden(stop: int | None = -1) -> Any:
        states = model.model(b["tokens"], b["attention_mask"], use_cache=False).last_hidden_state
        return states[:, s.prompt - 1 : stop].contiguous()

    def plain() -> Any:
        logps = model.lm_head(hidden()).float().log_softmax(-1).gather(-1, ids[..., None])[..., 0]
        ratio, gap = (logps - old).exp(), ref - logps
        gain = (ratio * advantages[:, None]).minimum(ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[:, None])
        return ((BETA * (gap.exp() - gap - 1) - gain) * mask).sum() / mask.sum()

    def our_model() -> Callable[[], Any]:
        from grpo_torch.integrations.transformers import model_grpo_loss

        return lambda: model_grpo_loss(model, b["tokens"], b["attention_mask"], **ours).loss

    def our_logits() -> Callable[[], Any]:
        from grpo_torch import grpo_loss

        return lambda: grpo_loss(model.lm_head(hidden()), action_ids=ids, inplace_backward=True, **ours).loss

    def liger_logits() -> Callable[[], Any]:
        from liger_kernel.transformers.grpo_loss import triton_grpo_loss

        loss = partial(triton_grpo_loss, temperature=1.0, beta=BETA, eps_low=CLIP, eps_high=CLIP, reduce=True)
        return lambda: loss(model.lm_head(hidden(None)), old, ref, ids, advantages, mask)[0]

    def liger_head() -> Callable[[], Any]:
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        loss = LigerFusedLinearGRPOLoss(BETA, compiled=False, epsilon_low=CLIP, epsilon_high=CLIP)
        return lambda: loss(hidden(), weight, ids, mask, advantages, None, ref, old)[0]

    return {
        "plain PyTorch": lambda: plain,
        "grpo_torch model_grpo_loss": our_model,
        "grpo_torch grpo_loss, in place": our_logits,
        "Liger triton_grpo_loss, in place": liger_logits,
        "Liger LigerFusedLinearGRPOLoss, not compiled": liger_head,
        FLOOR: lambda: lambda: hidden().float().mean(),
    }


def torch_rows(s: Shape, gpu: bool, repeats: int) -> Iterator[Row]:
    import torch

    model = random_model(s, torch.bfloat16, "cuda" if gpu else "cpu")
    b = {name: torch.tensor(value, device=model.device) for name, value in make_batch(s).items()}
    model.gradient_checkpointing_enable({"use_reentrant": False})
    b["attention_mask"] = torch.nn.functional.pad(b["completion_mask"].long(), (s.prompt, 0), value=1)

    def measure(build: Callable[[], Callable[[], Any]]) -> Row:
        forward = build()

        def step() -> float:
            model.zero_grad()
            loss = forward()
            loss.backward()
            return loss.item()  # queued behind the backward pass, so it waits for it

        loss = step()
        norm = torch.stack([p.grad.norm(dtype=torch.float32) for p in model.parameters()]).norm().item()
        model.zero_grad()
        if gpu:
            torch.cuda.reset_peak_memory_stats()
        step_ms = median_ms(step, repeats)
        peak = torch.cuda.max_memory_allocated() / 2**20 if gpu else None
        return {"step_ms": step_ms, "peak_mib": peak, "loss": loss, "gradient_norm": norm}

    for name, build in torch_losses(model, s, b).items():
        if gpu or "triton" not in name:
            yield attempt("torch", name, partial(measure, build))


def jax_rows(s: Shape, gpu: bool, repeats: int) -> Iterator[Row]:
    import jax
    import jax.numpy as jnp

    import grpo_jax

    size, length, dtype = s.hidden // s.heads, s.prompt + s.completion, jnp.bfloat16
    width = (s.heads + 2 * s.kv_heads) * size
    matrices = {"qkv": (s.hidden, width), "out": (s.hidden, s.hidden), "down": (s.intermediate, s.hidden)}
    matrices["gate_up"] = s.hidden, 2 * s.intermediate
    angles = np.arange(length)[:, None, None] * 1e6 ** (-np.arange(0, size, 2) / size)

    def initial_weights() -> dict[str, Any]:
        keys = iter(jax.random.split(jax.random.key(0), 5))
        layers = {k: 0.02 * jax.random.normal(next(keys), (s.layers, *v), dtype) for k, v in matrices.items()}
        layers |= {
            "bias": jnp.zeros((s.layers, width), dtype),
            "norms": jnp.ones((s.layers, 2, s.hidden), dtype),
        }
        embedding = 0.02 * jax.random.normal(next(keys), (s.vocab, s.hidden), dtype)
        return {"layers": layers, "embedding": embedding, "norm": jnp.ones(s.hidden, dtype)}

    def norm(x: Any, scale: Any) -> Any:
        x = jnp.float32(x)
        return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)).astype(dtype) * scale

    def rotate(x: Any) -> Any:
        (a, b), cos, sin = jnp.split(x, 2, -1), np.cos(angles), np.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(dtype)

    def attend(qkv: Any, implementation: Any) -> Any:
        q, k, v = jnp.split(qkv.reshape(s.batch, length, -1, size), [s.heads, s.heads + s.kv_heads], 2)
        # The padding is on the right, where a causal mask already hides it.
        out = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True, implementation=implementation)
        return out.reshape(s.batch, length, s.hidden)

    def try_cudnn() -> Row:
        gradient = jax.jit(jax.grad(lambda qkv: jax.checkpoint(partial(attend, implementation="cudnn"))(qkv).sum()))
        gradient(np.zeros((s.batch, length, width), dtype)).block_until_ready()
        return {}

    attention = "cudnn" if gpu and "error" not in attempt("jax", "cudnn", try_cudnn) else "xla"

    @jax.checkpoint
    def layer(x: Any, w: dict[str, Any]) -> tuple[Any, None]:
        x += attend(norm(x, w["norms"][0]) @ w["qkv"] + w["bias"], attention) @ w["out"]
        gate, up = jnp.split(norm(x, w["norms"][1]) @ w["gate_up"], 2, -1)
        return x + (jax.nn.silu(gate) * up) @ w["down"], None

    def plain(hidden: Any, head: Any, b: dict[str, Any]) -> Any:
        logits, mask, advantages = hidden @ head.T, b["completion_mask"], b["advantages"][:, None]
        chosen = jnp.take_along_axis(logits, b["action_ids"][..., None], -1)[..., 0]
        logps = chosen - jax.nn.logsumexp(jnp.float32(logits), -1)
        ratio, gap = jnp.exp(logps - b["old_logps"]), b["ref_logps"] - logps
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
        return ((BETA * (jnp.exp(gap) - gap - 1) - gain) * mask).sum() / mask.sum()

    losses = {
        "plain jax.numpy": plain,
        "grpo_jax grpo_loss": lambda x, w, b: grpo_jax.grpo_loss(x @ w.T, beta=BETA, clip_eps=CLIP, **b).loss,
        "grpo_jax linear_grpo_loss": lambda x, w, b: (
            grpo_jax.linear_grpo_loss(x, w, beta=BETA, clip_eps=CLIP, **b).loss
        ),
        FLOOR: lambda x, w, b: jnp.float32(x).mean(),
    }

    def compile_step(loss: Callable[..., Any]) -> Any:
        def forward(w: dict[str, Any], tokens: Any, b: dict[str, Any]) -> Any:
            x = jax.lax.scan(layer, w["embedding"][tokens], w["layers"])[0]
            hidden = norm(x[:, s.prompt - 1 : -1], w["norm"])
            return loss(hidden, w["embedding"], {**b, "action_ids": tokens[:, s.prompt :]})

        with tracing:
            step = jax.jit(jax.value_and_grad(forward)).lower(jax.eval_shape(initial_weights), tokens, batch)
        return step.compile()

    def measure(name: str) -> Row:
        step = steps[name].result()
        loss, gradients = step(weights, tokens, batch)
        row = {"loss": float(loss), "gradient_norm": float(gradient_norm(gradients)), "attention": attention}
        del gradients
        row["step_ms"] = median_ms(lambda: jax.block_until_ready(step(weights, tokens, batch)), repeats)
        # JAX's peak counter cannot be reset, so this is what the compiler allocates for the step.
        m = step.memory_analysis()
        total = m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes - m.alias_size_in_bytes
        return {**row, "peak_mib": total / 2**20}

    gradient_norm = jax.jit(lambda tree: sum(jnp.sum(jnp.float32(g) ** 2) for g in jax.tree.leaves(tree)) ** 0.5)
    batch = jax.device_put(make_batch(s))
    tokens, tracing = batch.pop("tokens"), threading.Lock()
    with ThreadPoolExecutor() as pool:  # compiling takes longer than all the timing
        steps = {name: pool.submit(compile_step, loss) for name, loss in losses.items()}
        weights = jax.jit(initial_weights)()
    for name in losses:
        yield attempt("jax", name, partial(measure, name))


def jax_in_child(arguments: argparse.Namespace) -> Iterator[Row]:
    """A process of its own gives the GPU's memory back, and runs while this one imports PyTorch's side."""
    command = [sys.executable, __file__, "--child", *sys.argv[1:]]
    # cuBLAS for every matrix product: tuning XLA's own kernels takes longer than the whole benchmark.
    flags = f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}"
    env = {**os.environ, "XLA_FLAGS": flags, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as child:
        if arguments.only is None:
            attempt("torch", "imports", lambda: {"loaded": importlib.import_module("transformers").Qwen2ForCausalLM})
        output = child.communicate()[0]
    yield from (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    if child.returncode:
        yield {"framework": "jax", "name": "grpo_jax", "error": f"exit status {child.returncode}"}


def compared(row: Row, earlier: list[Row]) -> Row:
    """The row, with its differences from the first one of its framework that ran."""
    first = next((r for r in [*earlier, row] if r["framework"] == row["framework"] and "loss" in r), row)
    if "error" in row or row["name"] == FLOOR:
        return row
    errors = {f"{key}_difference": abs(row[key] / first[key] - 1) for key in ("loss", "gradient_norm")}
    return {**row, **errors, "against": first["name"], "agrees": all(e < TOLERANCE for e in errors.values())}


def describe(row: Row) -> str:
    start = f"{row['framework']:6}{row['name']:46}"
    if "error" in row:
        return f"{start}failed: {row['error']}"
    memory = "" if row["peak_mib"] is None else f"{row['peak_mib']:,.0f} MiB"
    values = f"loss {row['loss']:.5f}  gradient norm {row['gradient_norm']:.5f}" if "agrees" in row else ""
    verdict = "" if row.get("agrees", True) else "  DISAGREES"
    return f"{start}{row['step_ms']:8.1f} ms {memory:>11}  {values}{verdict}"


def gpu_name() -> str | None:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True) if shutil.which(query[0]) else None
    return answer.stdout.splitlines()[0] if answer and answer.returncode == 0 else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after each row")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["jax", "torch"])
    parser.add_argument("--jax-limit", type=float, default=60, help="seconds before JAX's rows are given up")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    gpu = gpu_name()
    shape = Shape() if gpu else TOY
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if gpu else "cpu"  # so that JAX cannot miss the GPU quietly
    if arguments.child:
        faulthandler.dump_traceback_later(arguments.jax_limit, exit=True)
        for row in jax_rows(shape, bool(gpu), arguments.repeats):
            print(json.dumps(row), flush=True)
        return 0

    print(gpu or "No GPU: a toy shape on the CPU, without Triton. The times mean nothing.", shape, sep="\n")
    names = ("jax", "torch", "triton", "transformers", "liger-kernel")
    versions = {name: found.version for name in names for found in metadata.distributions(name=name)}
    rows: list[Row] = []
    report = {"device": gpu or "cpu", "shape": shape._asdict(), "versions": versions, "rows": rows}
    report["active_tokens"] = int(make_batch(shape)["completion_mask"].sum())
    sources = {"jax": jax_in_child(arguments), "torch": torch_rows(shape, bool(gpu), arguments.repeats)}
    for framework in [arguments.only] if arguments.only else sources:
        for row in sources[framework]:
            rows.append(compared(row, rows))
            print(describe(rows[-1]), flush=True)
            if arguments.output:
                arguments.output.write_text(json.dumps(report, indent=1) + "\n")
    return int(any(row["name"].startswith("grpo_") and not row.get("agrees") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
