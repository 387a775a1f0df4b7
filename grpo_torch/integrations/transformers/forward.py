"""One forward pass of a model as the user holds it, with its tokens scored from the head wherever that is exact."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Generic, NamedTuple, Protocol, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from grpo_torch.integrations.transformers.head import Visit, is_plain
from grpo_torch.integrations.transformers.placeholder import tied_to
from grpo_torch.integrations.transformers.scorers import Logits, Scorer
from grpo_torch.integrations.transformers.tail import Tail

R = TypeVar("R")


class Output(Protocol):
    logits: Tensor


class Scored(NamedTuple, Generic[R]):
    scores: R
    output: Output  # the model's own, though its logits need not be


# By the outermost wrapper, whose calls all ranks make together. A string says why the logits are needed.
_LEARNT: WeakKeyDictionary[nn.Module, Tail | str] = WeakKeyDictionary()
_WARNED: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def causal_lm(model: nn.Module) -> nn.Module:
    """The language model inside the wrappers, which may hold a critic too."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = (module for module in modules if hasattr(type(module), "get_output_embeddings"))
    outermost = next(found, None)
    with_head = (x for x in chain([outermost], found) if x is not None and x.get_output_embeddings() is not None)  # type: ignore[operator]
    inner = next(with_head, outermost)
    name = type(model if inner is None else inner).__name__
    is_seq2seq = getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
    if inner is None or is_seq2seq or name.endswith(("MaskedLM", "Classification")):
        raise TypeError(
            f"model must be a Hugging Face causal language model or a wrapper of one, got {name}. "
            "For another model, call linear_grpo_loss or linear_token_logps on its hidden states."
        )
    if getattr(inner, "dtype", None) == torch.float64:
        raise TypeError("model must have float16, bfloat16 or float32 weights, got float64. Pass model.float().")
    return inner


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
        self.inner, self.input_ids = causal_lm(model), cast(Tensor, inputs["input_ids"])
        self.head: nn.Module = self.inner.get_output_embeddings()  # type: ignore[operator]
        self.takes = inspect.signature(type(self.inner).forward).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.takes.values())
        self.inputs = {"use_cache": False, **inputs} if takes_any or "use_cache" in self.takes else inputs

    def obstacle(self) -> str | None:
        if isinstance(self.model, nn.DataParallel):
            return "DataParallel splits the batch"
        if is_plain(self.head):
            return None
        if self.head is None:
            return "it names no output layer"
        kind = next(cls for cls in type(self.head).__mro__ if not cls.__name__.startswith("FSDP"))
        return f"its output layer is a {kind.__module__}.{kind.__name__}"

    def _run(self, visit: Visit[R], **more: int) -> tuple[Tensor, Output]:
        with visit.at(self.head) if visit.tail is not None or self.float32 else contextlib.nullcontext():
            output = self.model(**self.inputs, **more)
        logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", None)
        if logits is None:
            raise TypeError(
                f"model returns no logits. Load it with AutoModelForCausalLM, not {type(self.inner).__name__}."
            )
        return logits, output

    def from_logits(self, reason: str, all_rows: bool) -> Scored[R]:
        """A tail that we do not know gets `all_rows`, as it may count their positions."""
        last_rows = {} if all_rows or "logits_to_keep" not in self.takes else {"logits_to_keep": self.shape[1] + 1}
        return self._score_logits(*self._run(Visit(self.score, self.shape, None, self.float32), **last_rows), reason)

    def _score_logits(self, logits: Tensor, output: Output, reason: str) -> Scored[R]:
        scores = self.score(Logits(logits, self.shape[1]))
        if not _WARNED.get(self.inner):
            _WARNED[self.inner] = True
            warnings.warn(
                f"{type(self.inner).__name__} is scored from its full logits, because {reason}. The result is right, "
                "but it takes more time and memory, and logits_dtype and chunk_tokens have no effect.",
                stacklevel=1,
            )
        return Scored(scores, output)

    def from_head(self, guess: Tail) -> Scored[R] | Tail | str:
        """The scores if `guess` is the model's tail, or else that tail, or else why the logits are needed."""
        visit = Visit(self.score, self.shape, guess, self.float32)
        try:
            logits, output = self._run(visit)
        except RuntimeError as error:
            if type(error).__name__ == "Unsupported":  # which torch.compile raises, and does not export
                return "torch.compile may not break its graph at the output layer"
            raise
        if visit.error is not None:
            raise visit.error
        if visit.watch is None:  # so these are the real logits
            return self._score_logits(logits, output, visit.why_not)
        tail = visit.watch.tail(logits)
        return Scored(tied_to(logits, cast(R, visit.scores), self.input_ids.device), output) if tail == guess else tail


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
        return call.from_logits(reason, all_rows=False)
    learnt, replays = _LEARNT.get(model, Tail()), _replays(call.input_ids)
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
    _LEARNT[model] = reason
    return call.from_logits(reason, all_rows=True)
