"""What has been learnt about each model. It lies beside the model, and holds nothing of any batch."""

import dataclasses
from weakref import WeakKeyDictionary

from torch import nn

from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.layouts import LayoutName
from grpo_torch.models.lm_head.transform import LogitTransform
from grpo_torch.models.model import Model
from grpo_torch.models.passes import ChosenLayout
from grpo_torch.models.probe.checks import Findings, examine
from grpo_torch.models.probe.hooks import Hooks

_ADAPTER_STATE = ("active_adapter", "_disable_adapters")


def _structure(model: Model) -> object:
    """Changes when a layer, its forward or the active adapter does, or the adapters are turned off."""
    layers = (
        (type(x), getattr(x.forward, "__code__", None), *(str(vars(x).get(name)) for name in _ADAPTER_STATE))
        for x in model.modules
    )
    return model.implementation, tuple(layers)


@dataclasses.dataclass
class Knowledge:
    transform: LogitTransform | str = dataclasses.field(default_factory=LogitTransform)  # or why the logits are needed
    no_tree: str | None = None  # what a real pass showed, and the examination had not
    reports_router_loss: bool = False  # although its config does not say so
    hooks: Hooks = dataclasses.field(default_factory=Hooks)
    findings: dict[object, Findings] = dataclasses.field(default_factory=dict)

    def _examined(self, model: Model, batch: ModelBatch, for_tree: bool) -> Findings:
        if isinstance(model.outer, nn.DataParallel):
            return Findings("DataParallel splits the batch")
        if not model.implementation:
            return Findings("it does not attend through transformers' attention interface")
        subject = _structure(model), frozenset(batch.settings.items()), batch.device.type, for_tree
        if (subject, self.hooks.acting(model.modules)) not in self.findings:
            found = examine(model, batch.settings, batch.device, self.hooks, for_tree)
            self.findings[subject, self.hooks.acting(model.modules)] = found
        return self.findings[subject, self.hooks.acting(model.modules)]

    def layout(self, model: Model, batch: ModelBatch, asked: LayoutName | None) -> ChosenLayout:
        """The model is examined whatever the batch holds, as another rank's batch may hold something else."""
        if asked not in (None, "tree", "padded"):
            raise ValueError(f"layout must be 'tree', 'padded' or None, got {asked!r}.")
        obstacle, padding_matters = self._examined(model, batch, for_tree=asked != "padded")
        if asked == "padded":
            return ChosenLayout("padded", "layout='padded' asks for it", padding_matters)
        if model.rotary_limit() is not None:
            obstacle = "its rotary frequencies depend on the longest row of a pass"
        obstacle = obstacle or self.no_tree
        if obstacle is None and not batch.further_inputs:
            return ChosenLayout("tree", "only attention mixes this model's tokens")
        reason = f"{model.name}: {obstacle}" if obstacle else f"the call gives the model {batch.further_inputs[0]}"
        if asked == "tree":
            raise ValueError(f"layout='tree' cannot run ({reason}). Leave layout out to get the padded layout.")
        return ChosenLayout("padded", reason, padding_matters)


_BY_MODEL: WeakKeyDictionary[nn.Module, Knowledge] = WeakKeyDictionary()


def knowledge_of(model: Model) -> Knowledge:
    """By the outermost wrapper, whose calls all ranks make together."""
    return _BY_MODEL.setdefault(model.outer, Knowledge())
