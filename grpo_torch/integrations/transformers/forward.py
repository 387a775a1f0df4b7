"""One forward pass of a model as the user holds it, with its tokens scored from the head wherever that is exact."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from grpo_torch.integrations.transformers.head import Visit, is_plain, tied_to
from grpo_torch.integrations.transformers.scorers import Logits, Scorer
from grpo_torch.integrations.transformers.tail import Tail, fit, has_one_source

R = TypeVar("R")

_UNKNOWN_TAIL = "it does more to its logits than scale them and cap them"


class Output(Protocol):
    logits: Tensor


class Scored(NamedTuple, Generic[R]):
    scores: R
    output: Output  # the model's own, though its logits need not be


class _Learnt(NamedTuple):
    tail: Tail = Tail()
    response: Tensor | None = None  # to the known logits; None is those logits themselves


# By the outermost wrapper, whose calls all ranks make together. A string says why the logits are needed.
_LEARNT: WeakKeyDictionary[nn.Module, _Learnt | str] = WeakKeyDictionary()
_WARNED: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def causal_lm(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.Module):
        for module in model.modules():
            if hasattr(type(module), "get_output_embeddings"):
                if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
                    break
                return module
    raise TypeError(
        f"model must be a Hugging Face causal language model or a wrapper of one, got {type(model).__name__}. "
        "For another model, call linear_grpo_loss or linear_token_logps on its hidden states."
    )


class _Call(Generic[R]):
    def __init__(
        self,
        model: nn.Module,
        inputs: Mapping[str, object],
        shape: torch.Size,
        score: Callable[[Scorer], R],
        float32: bool,
    ) -> None:
        self.model, self.shape, self.score, self.float32 = model, shape, score, float32
        self.inner = causal_lm(model)
        self.head: nn.Module = self.inner.get_output_embeddings()  # type: ignore[operator]
        self.takes = inspect.signature(type(self.inner).forward).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.takes.values())
        self.inputs = {"use_cache": False, **inputs} if takes_any or "use_cache" in self.takes else inputs

    def obstacle(self) -> str | None:
        if isinstance(self.model, nn.DataParallel):
            return "DataParallel splits the batch"
        if is_plain(self.head):
            return None
        kind = next((cls for cls in type(self.head).__mro__ if "forward" in vars(cls)), None)  # under FSDP's own class
        return f"its output layer is a {kind.__module__}.{kind.__name__}" if kind else "it names no output layer"

    def _run(self, visit: Visit[R], **more: int) -> tuple[Tensor, Output]:
        with visit.at(self.head) if visit.tail is not None or self.float32 else contextlib.nullcontext():
            output = self.model(**self.inputs, **more)
        logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", None)
        if logits is None:
            raise TypeError(
                f"model returns no logits. Load it with AutoModelForCausalLM, not {type(self.inner).__name__}."
            )
        return logits, output

    def from_logits(self, reason: str) -> Scored[R]:
        last_rows = {"logits_to_keep": self.shape[1] + 1} if "logits_to_keep" in self.takes else {}
        logits, output = self._run(Visit(self.score, self.shape, None, self.float32), **last_rows)
        scores = self.score(Logits(logits, self.shape[1]))
        if not _WARNED.get(self.inner):
            _WARNED[self.inner] = True
            warnings.warn(
                f"{type(self.inner).__name__} is scored from its full logits, because {reason}. The result is right, "
                "but it takes more time and memory, and logits_dtype and chunk_tokens have no effect.",
                stacklevel=1,
            )
        return Scored(scores, output)

    def from_head(self, learnt: _Learnt) -> Scored[R] | _Learnt | str:
        """The scores if the model's tail is still the one that was `learnt`, or else what it is now."""
        visit = Visit(self.score, self.shape, learnt.tail, self.float32)
        try:
            logits, output = self._run(visit)
        except (RuntimeError, IndexError, ValueError) as error:
            if visit.returned is not None and not isinstance(error, torch.OutOfMemoryError):
                return _UNKNOWN_TAIL  # which needs logits of the real shape
            if type(error).__name__ == "Unsupported":
                return "torch.compile may not break its graph at the output layer"
            raise
        if visit.error is not None:
            raise visit.error
        if visit.returned is None:
            return visit.why_not
        if visit.repeated:
            return "it uses its output layer more than once"
        if logits.grad_fn is not None and not has_one_source(logits.grad_fn, visit.source):
            return "something that is trained changes its logits after the output layer"
        response = logits.detach().to(visit.known)
        if not torch.equal(response, visit.known if learnt.response is None else learnt.response.to(response)):
            tail = fit(visit.known, response)
            if tail != learnt.tail:
                return _UNKNOWN_TAIL if tail is None else _Learnt(tail, response)
        return Scored(tied_to(logits, visit.scores), output)


def _replays(like: Tensor) -> Iterator[None]:
    """Each turn starts from the same random state, so that a repeated pass drops out what the first did."""
    on_host, on_devices = torch.get_rng_state(), get_device_states(like)
    while True:
        yield
        torch.set_rng_state(on_host)
        if on_devices[0]:
            set_device_states(*on_devices, device_type=like.device.type)


@torch.compiler.disable
def score_model(
    model: nn.Module,
    inputs: Mapping[str, object],
    shape: torch.Size,
    score: Callable[[Scorer], R],
    float32: bool = False,
) -> Scored[R]:
    """Runs `model(**inputs)`, and `score` on what gives the logits of the last `shape[1]` tokens.

    The pass guesses that the model's tail is as it last was, at first that there is none, and checks the guess
    afterwards. If it was wrong the pass is repeated, so `score` must have no side effects.
    """
    call = _Call(model, inputs, shape, score, float32)
    if reason := call.obstacle():
        return call.from_logits(reason)
    learnt, replays = _LEARNT.get(model, _Learnt()), _replays(cast(Tensor, inputs["input_ids"]))
    for _ in range(2):
        if isinstance(learnt, str):
            break
        next(replays)
        outcome = call.from_head(learnt)
        if isinstance(outcome, Scored):
            _LEARNT[model] = learnt
            return outcome
        learnt = outcome
    reason = learnt if isinstance(learnt, str) else "what it does to its logits changes from call to call"
    next(replays)
    scored = call.from_logits(reason)
    _LEARNT[model] = reason  # only now, as an error may have had another cause than the known logits
    return scored
