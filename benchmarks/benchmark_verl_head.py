"""The verl adapter's `linear_cross_entropy` beside verl's own Triton kernel: errors against float64, time and memory.

Both are checked alone and on two gloo ranks that share one GPU, where the adapter's Megatron scoring is checked too.
The exit status is 1 if any error is above its bound. Only verl's wheel is needed, without its dependencies. Without a
GPU, verl's kernel is left out and the sizes are small.
"""

import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from contenders.torch_peers import verl_kernel
from harness.timing import alternate

Head: TypeAlias = Callable[..., tuple[Tensor, Tensor]]

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
VOCABULARY, HIDDEN_SIZES = (151_936, (1536, 4096)) if ON_GPU else (1000, (128, 256))
# Multiples of 16, so that verl's kernels compile once. Its "sum" and "mean" are right only for those.
CHECKED_TOKENS, TIMED_TOKENS = (3008, 16_384) if ON_GPU else (48, 256)
TEMPERATURE, RANKS, LAPS, REFERENCE_ROWS, SECONDS_FOR_RANKS = 0.7, 2, 6, 512, 90
# The largest absolute error of a score, and the relative error of a bfloat16 gradient's norm.
SCORE_BOUND, GRADIENT_BOUND = 1e-3, 2e-2
STEPS = {"scoring": 0, "training": 1, "training with an entropy bonus": 2}  # how many outputs get a gradient


class Problem(NamedTuple):
    hidden: Tensor
    weight: Tensor
    labels: Tensor
    slopes: Tensor  # `[2, tokens]`: of the log-probabilities and of the entropy


def _heads() -> dict[str, Head]:
    theirs = verl_kernel()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "grpo_torch leaves .*cannot be imported")  # the engines, which need Ray
        from grpo_torch.integrations.verl import linear_cross_entropy
    return {"ours": linear_cross_entropy, "verl": theirs} if ON_GPU else {"ours": linear_cross_entropy}


def _problem(tokens: int, hidden_size: int) -> Problem:
    """The same on every rank. The logits have a standard deviation of 2."""
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, hidden_size, dtype=torch.bfloat16, device=DEVICE) for n in (tokens, VOCABULARY))
    labels, slopes = torch.randint(VOCABULARY, (tokens,), device=DEVICE), torch.randn(2, tokens, device=DEVICE)
    return Problem(hidden, weight.mul_(2 / hidden_size**0.5), labels, slopes)


def _exact(logits: Tensor, temperature: Tensor | float, labels: Tensor, slopes: Tensor) -> list[Tensor]:
    """Log-probabilities, entropy and the logits' gradient, in float64."""
    logits = logits.double().requires_grad_()
    logps = (logits / temperature).log_softmax(-1)
    scores = torch.stack([logps.gather(-1, labels[:, None])[:, 0], -(logps.exp() * logps).sum(-1)])
    return [*scores.detach(), *torch.autograd.grad(scores, logits, slopes.double())]


def _exact_head(problem: Problem, own: slice) -> list[Tensor]:
    """The scores, and the gradients that flow through these rows of the weight."""
    hidden, weight = problem.hidden.double(), problem.weight.double()
    parts, by_weight = [], torch.zeros_like(weight[own])
    for start in range(0, len(hidden), REFERENCE_ROWS):
        rows = slice(start, start + REFERENCE_ROWS)
        *scores, by_logit = _exact(hidden[rows] @ weight.T, TEMPERATURE, problem.labels[rows], problem.slopes[:, rows])
        parts.append((*scores, by_logit[:, own] @ weight[own]))
        by_weight.addmm_(by_logit[:, own].T, hidden[rows])
    return [*(torch.cat(part) for part in zip(*parts, strict=True)), by_weight]


def _agree(title: str, got: Sequence[Tensor], want: Sequence[Tensor]) -> bool:
    """Both are the two scores and then the gradients."""
    pairs = [(x.detach().double(), y.detach().double()) for x, y in zip(got, want, strict=True)]
    scores = [(x - y).abs().max().item() for x, y in pairs[:2]]
    gradients = [((x - y).norm() / y.norm()).item() for x, y in pairs[2:]]
    passed = all(x.shape == y.shape for x, y in pairs)
    passed &= all(error < SCORE_BOUND for error in scores) and all(error < GRADIENT_BOUND for error in gradients)
    errors = "".join(f"{error:10.1e}" for error in (*scores, *gradients))
    print(f"{title:<56}{errors}{'' if passed else '  FAILED'}", flush=True)
    return passed


def _check_heads(hidden_size: int, reduction: str, group: dist.ProcessGroup | None, own: slice) -> bool:
    problem, place = _problem(CHECKED_TOKENS, hidden_size), "alone" if group is None else f"rank {group.rank()}"
    slopes = list(problem.slopes.clone())
    if reduction == "mean":  # its slope is the number of tokens, which is 1 for each of them
        slopes[0] = problem.slopes[0].fill_(1).sum()
    results = {"float64": _exact_head(problem, own)}
    if reduction == "mean":
        results["float64"][0] = results["float64"][0].mean()
    inputs, passed = (problem.hidden.requires_grad_(), problem.weight[own].clone().requires_grad_()), True
    for name, head in _heads().items():
        scores = head(*inputs, problem.labels, TEMPERATURE, reduction, group)
        got = [*scores, *torch.autograd.grad(scores, inputs, slopes)]
        for other, want in results.items():
            passed &= _agree(f"{place}, H={hidden_size}, {reduction}: {name} against {other}", got, want)
        results[name] = got
    return passed


def _check_megatron(dtype: torch.dtype, group: dist.ProcessGroup, own: slice) -> bool:
    """As the engine's logits processor calls it. The last token is padding, whose temperature is next to 0."""
    from grpo_torch.integrations.verl.megatron import score_shard

    hidden, weight, labels, slopes = _problem(min(CHECKED_TOKENS, REFERENCE_ROWS), HIDDEN_SIZES[0])
    logits, temperature = (hidden @ weight.T).to(dtype), torch.rand(len(labels), device=DEVICE) + 0.5
    logps, entropy, gradient = _exact(logits.clone(), temperature[:, None], labels, slopes)
    temperature[-1], slopes[:, -1], gradient[-1] = 1e-8, 0, 0
    shard = logits[None, :, own].clone().requires_grad_()
    scored = score_shard(shard, labels[None], group, with_entropy=True, temperature=temperature[None], overwrite=True)
    scores = scored["log_probs"][0], scored["entropy"][0]
    got = *(x[:-1] for x in scores), torch.autograd.grad(scores, shard, list(slopes))[0][0]
    title = f"rank {group.rank()}, Megatron, {dtype}: ours against float64"
    return _agree(title, got, (logps[:-1], entropy[:-1], gradient[:, own]))


def _check_on_rank(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=SECONDS_FOR_RANKS), RANKS, rank)
    group, own = dist.new_group(), slice(rank * VOCABULARY // RANKS, (rank + 1) * VOCABULARY // RANKS)
    passed = [_check_heads(HIDDEN_SIZES[0], "none", group, own)]
    passed += [_check_megatron(dtype, group, own) for dtype in (torch.bfloat16, torch.float32)]
    dist.barrier()  # a rank that fails ends the other, which must have printed its errors by then
    dist.destroy_process_group()
    sys.exit(not all(passed))


def _ranks_passed(ranks: torch.multiprocessing.ProcessContext, deadline: float) -> bool:
    try:
        while not ranks.join(timeout=1):
            if time.monotonic() > deadline:
                for process in ranks.processes:
                    process.kill()
                print(f"The ranks did not finish in {SECONDS_FOR_RANKS} s.")
                return False
    except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
        print(error)
        return False
    return True


def _seconds(head: Head, problem: Problem, trained_outputs: int, tokens: int) -> float:
    inputs = problem.hidden[:tokens].detach().requires_grad_(), problem.weight.detach().requires_grad_()
    slopes = [slope[:tokens] for slope in problem.slopes[:trained_outputs]]
    wait = torch.cuda.synchronize if ON_GPU else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    with torch.set_grad_enabled(trained_outputs > 0):
        scores = head(*inputs, problem.labels[:tokens], TEMPERATURE, "none", None)
    if trained_outputs:
        torch.autograd.grad(scores[:trained_outputs], inputs, slopes)
    wait()
    return time.perf_counter() - start


def _peak_mib(step: Callable[[], object]) -> float:
    """Beyond the arguments, with the gradients."""
    if not ON_GPU:
        return float("nan")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _time_heads(hidden_size: int) -> None:
    counts = [TIMED_TOKENS + 16 * (2 * lap - LAPS + 1) for lap in range(LAPS)]
    problem = _problem(max(counts), hidden_size)
    for title, trained_outputs in STEPS.items():
        steps = {name: partial(_seconds, head, problem, trained_outputs) for name, head in _heads().items()}
        for step in steps.values():
            step(max(counts))  # compiles, and grows the allocator
        mib = {name: _peak_mib(partial(step, TIMED_TOKENS)) for name, step in steps.items()}
        laps = [[partial(step, count) for count in counts] for step in steps.values()]
        ours, ratios = alternate(laps[0], laps[-1])
        seconds = {"ours": ours, "verl": [own / ratio for own, ratio in zip(ours, ratios, strict=True)]}
        cells = [f"{name} {1e3 * statistics.median(seconds[name]):6.1f} ms {mib[name]:6.0f} MiB" for name in steps]
        print(f"H={hidden_size}, {title:<32}", *cells, sep="   ", flush=True)


def main() -> int:
    start = time.monotonic()
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, torch {torch.__version__}, V={VOCABULARY}, bfloat16")
    print(f"{f'Errors on {CHECKED_TOKENS} tokens':<56}      logp   entropy  gradients (input, weight)", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        # The ranks compile while this process does, and have finished before anything is timed.
        ranks = torch.multiprocessing.spawn(_check_on_rank, (folder,), RANKS, join=False, daemon=True)
        cases = [*((size, "none") for size in HIDDEN_SIZES), (HIDDEN_SIZES[0], "mean")]
        passed = [_check_heads(size, reduction, None, slice(None)) for size, reduction in cases]
        passed.append(_ranks_passed(ranks, start + SECONDS_FOR_RANKS))
    print(f"\nMedians of {LAPS} steps of about {TIMED_TOKENS} tokens, each with a new count, and the peak memory")
    for size in HIDDEN_SIZES:
        _time_heads(size)
    print(f"\n{'All agree' if all(passed) else 'FAILED'}, in {time.monotonic() - start:.0f} s.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
