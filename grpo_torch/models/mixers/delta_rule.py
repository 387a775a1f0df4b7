"""How the tree reaches the delta rule inside transformers' gated delta nets: in place of their `cu_seqlens`."""

import functools
import sys
from typing import cast

import torch
from torch import Tensor, nn

from grpo_torch.tree.recurrent import Recurrence, Rule

KEYWORD = "cu_seq_lens_q"  # which the module hands to its rule as `cu_seqlens`
_GLOBAL, _ATTRIBUTE = "torch_chunk_gated_delta_rule", "chunk_gated_delta_rule"  # either may be fla's function


class Request:
    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence, self.is_served = recurrence, False

    @torch.compiler.disable  # its sizes are new in every pass
    def serve(self, own: Rule, *heads: Tensor, g: Tensor, beta: Tensor, **options: object) -> tuple[Tensor, None]:
        self.is_served = True
        return self._recurrence(own, *heads, g, beta, **options), None


def _switched(own: Rule) -> Rule:
    @functools.wraps(own, updated=())
    def rule(*heads: Tensor, **options: object) -> tuple[Tensor, Tensor | None]:
        if not isinstance(request := options.get("cu_seqlens"), Request):
            return own(*heads, **options)
        return request.serve(own, *heads, **{name: x for name, x in options.items() if name != "cu_seqlens"})

    return rule  # type: ignore[return-value]


@functools.cache
def _switch_global(module_name: str) -> None:
    if _GLOBAL in (names := vars(sys.modules[module_name])):
        names[_GLOBAL] = _switched(names[_GLOBAL])


@functools.cache
def _switch_attribute(kind: type) -> None:
    """In older releases each module holds its own function, and it goes on holding it."""

    def hold(module: nn.Module, own: Rule) -> None:
        vars(module)[_ATTRIBUTE] = own

    def look_up(module: nn.Module) -> Rule:
        return _switched(object.__getattribute__(module, "__dict__")[_ATTRIBUTE])  # torch.compile recurses on `vars`

    setattr(kind, _ATTRIBUTE, property(look_up, hold))


def switch_rule_of(module: nn.Module) -> None:
    """For good, because a checkpointed layer calls it again in the backward pass. Other calls go straight through."""
    if _ATTRIBUTE in vars(module):
        _switch_attribute(cast(type, type(module)))
    else:
        _switch_global(type(module).forward.__module__)
