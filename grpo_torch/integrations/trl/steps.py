"""When a micro-batch may wait for the end of its optimizer step, at which all the step's rows are known."""

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor, nn
from transformers.training_args import OptimizerNames

from grpo_torch.integrations.trl.joining import Inputs
from grpo_torch.integrations.trl.metrics import log_token_shares
from grpo_torch.integrations.trl.micro_batch import MicroBatchLoss
from grpo_torch.integrations.trl.stock import is_trls_own, replaced
from grpo_torch.integrations.trl.waiting import Waiting
from grpo_torch.models import Model


@contextlib.contextmanager
def _with_method(owner: object, name: str, method: Callable[..., object]) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


class Steps:
    def __init__(self, loss: MicroBatchLoss) -> None:
        self.loss, self.trainer, self.scoring = loss, loss.trainer, loss.scoring
        self._waiting: Waiting | None = None  # during `train`
        self._is_overridden = False  # `training_step`, by code that may catch its errors
        self._may_wait = self._saw_step = self._saw_loss = False  # in this micro-batch

    def _why_not_wait(self) -> str:
        """Why each micro-batch's gradient must be computed in its own turn."""
        args, optimizer = self.trainer.args, OptimizerNames(self.trainer.args.optim).value
        causes = {
            replaced(self.trainer, self.loss.adapter, "compute_loss", "_compute_loss"): True,  # it may scale each loss
            "your own training_step": not self._saw_step or not is_trls_own(self.scoring.stock.training_step),
            f"optim={optimizer!r}": "lomo" in optimizer,  # it steps in each backward pass
            "DataParallel": args.n_gpu > 1,
        }
        return ", ".join(name for name, applies in causes.items() if name and applies)

    def _tell_of_lost_savings(self) -> None:
        if self.scoring.is_newer or not (cause := self._why_not_wait()):
            return
        if self.trainer.args.gradient_accumulation_steps > 1:
            self.scoring.say_once(f"With {cause}, prompts are shared only within each micro-batch, which saves less.")
        elif not self._saw_loss:
            self.scoring.say_once(f"With {cause}, no row skips its backward pass, which saves less.")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Sees each micro-batch end from outside any subclass, which may skip one, or catch its error."""
        trainer, waiting, outermost = self.trainer, Waiting(self.loss), self.trainer.training_step

        def training_step(*args: object, **kwargs: object) -> Tensor:
            self._saw_step = self._saw_loss = False
            loss = outermost(*args, **kwargs)
            if self._saw_step or self._saw_loss:  # or it was skipped
                self._tell_of_lost_savings()
            if trainer.accelerator.sync_gradients:
                loss = loss + untold if (untold := waiting.end_step()) else loss
                log_token_shares(trainer, self.scoring.count)
            return loss

        self._waiting, self._is_overridden = waiting, bool(replaced(trainer, self.loss.adapter, "training_step"))
        try:
            with _with_method(trainer, "training_step", training_step):
                yield
        finally:
            self._waiting = None

    @contextlib.contextmanager
    def micro_batch(self) -> Iterator[None]:
        """Around TRL's `training_step`. One that waits has no backward pass: DeepSpeed cannot take an empty one."""
        waiting, accelerator, self._saw_step = self._waiting, self.trainer.accelerator, True
        if waiting is None or not waiting.is_open or self.trainer.args.gradient_accumulation_steps == 1:
            yield
            return
        backward, self._may_wait = accelerator.backward, not self._why_not_wait()

        def backward_unless_waiting(loss: Tensor, **more: object) -> None:
            if not waiting.micro_batches:
                backward(loss, **more)

        try:
            with _with_method(accelerator, "backward", backward_unless_waiting):
                yield
        except Exception:
            # Code that catches this expects the earlier gradients. Other ranks would not join in computing them.
            if self._is_overridden and accelerator.num_processes == 1:
                with contextlib.suppress(Exception):  # the end of the step tries again
                    waiting.catch_up()
            raise
        finally:
            self._may_wait = False

    def compute_loss(self, model: nn.Module, inputs: Inputs) -> Tensor:
        self._saw_loss = True
        if self._may_wait and self._waiting is not None:
            return self._waiting.add(Model(model), inputs)
        return self.loss(Model(model), inputs)
