"""Backward passes that the trainer does not know of, made as it makes those of its own micro-batches."""

import contextlib
from collections.abc import Iterator
from typing import cast

from accelerate.utils import DistributedType
from torch import Tensor

from grpo_torch.integrations.trl.stock import Trainer


@contextlib.contextmanager
def before_the_last(trainer: Trainer, is_last: bool) -> Iterator[None]:
    """As in a micro-batch that does not end its step. At the end, DeepSpeed steps and TRL adapts its entropy bonus."""
    syncs = trainer.accelerator.sync_gradients
    trainer.accelerator.sync_gradients = syncs and is_last
    try:
        yield
    finally:
        trainer.accelerator.sync_gradients = syncs


def without_reduction(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """The ranks keep their gradients to themselves, wherever the trainer's loop would have them do so."""
    accelerator = trainer.accelerator
    always_reduces = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    if always_reduces or accelerator.distributed_type == DistributedType.DEEPSPEED:
        return contextlib.nullcontext()
    sharded_on_loading = getattr(trainer, "is_distributed_loading_by_transformers", False)  # unknown to Accelerate
    if sharded_on_loading and hasattr(trainer.model, "set_requires_gradient_sync"):
        return trainer._defer_fsdp_gradient_reduction()  # type: ignore[attr-defined]  # as new as that flag
    return accelerator.no_sync(trainer.model_wrapped)


def backward(trainer: Trainer, loss: Tensor) -> None:
    unscaled = {"scale_wrt_gas": False} if trainer.accelerator.distributed_type == DistributedType.DEEPSPEED else {}
    trainer.accelerator.backward(loss, **unscaled)


class Accumulation:
    """The backward passes of a step. The last one is left to the trainer, whose wrappers then exchange gradients."""

    def __init__(self, trainer: Trainer, passes: int) -> None:
        self.trainer, self.left = trainer, passes
        self.last: Tensor | None = None

    def next_pass(self) -> contextlib.AbstractContextManager[None]:
        """Around a forward pass and its `add`."""
        self.left -= 1
        return without_reduction(self.trainer) if self.left else contextlib.nullcontext()

    def add(self, loss: Tensor) -> None:
        if not self.left:
            self.last = loss
            return
        with before_the_last(self.trainer, False):
            backward(self.trainer, loss)

    def finish(self, value: Tensor) -> Tensor:
        """The whole step's loss, with the gradient that is still missing."""
        last = cast(Tensor, self.last)
        return value.detach() + (last - last.detach())
