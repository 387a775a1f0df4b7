"""The caller's surrogate, mapped over tokens and differentiated. Under vmap it cannot see another token."""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from grpo_jax.semantics.arguments.surrogate import CALLING_RULE, CustomSurrogate
from grpo_jax.semantics.records import CustomTerms
from grpo_torch.arrays import xp


def eager_terms(custom: CustomSurrogate, arguments: Sequence[Tensor]) -> CustomTerms[Tensor]:
    """On a small graph of its own, because `torch.func.grad` refuses to run inside a checkpoint."""
    if not len(arguments[0]):
        return CustomTerms(arguments[0], *[arguments[place] for place in custom.differentiated])
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),  # in place of a checkpoint's
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(False),  # a masked token's slope may be NaN, and is dropped
    ):
        copies = [x.clone() for x in arguments]  # the function may write to them
        leaves = [copies[place].requires_grad_() for place in custom.differentiated]
        try:
            loss = torch.vmap(functools.partial(custom.loss, xp))(*copies)
        except Exception as error:
            error.add_note(CALLING_RULE)
            raise
        if not loss.requires_grad:
            return CustomTerms(loss, *map(torch.zeros_like, leaves))
        slopes = torch.autograd.grad(loss, leaves, torch.ones_like(loss), materialize_grads=True)
    return CustomTerms(loss.detach(), *slopes)


def terms_in_an_operator(custom: CustomSurrogate, arguments: Sequence[Tensor]) -> CustomTerms[Tensor]:
    """On a thread of its own, because the dispatcher turns vmap off on the thread that runs an operator."""
    like = arguments[0]
    stream = contextlib.nullcontext() if like.is_cpu else torch.accelerator.current_stream(like.device)

    def run() -> CustomTerms[Tensor]:
        with stream:
            return eager_terms(custom, arguments)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
