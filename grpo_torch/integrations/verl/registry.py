"""Our engines in verl's registry. One that names a vendor wins over verl's own, which name none."""

import contextlib
import warnings

from verl.workers.engine import EngineRegistry

from grpo_torch.integrations.verl.engine import TreeEngine

_FSDP, _PLATFORM = ["fsdp", "fsdp2"], ("cuda", "nvidia")


def _without_the_tree(model_type: str, backends: list[str], name: str) -> None:
    """verl's own engine, which says once what it does not get."""

    def initialise(self: object, *arguments: object, **keywords: object) -> None:
        warnings.warn(f"grpo_torch runs {name} as verl lays it out, and not on the tree.", stacklevel=1)
        theirs.__init__(self, *arguments, **keywords)

    theirs = EngineRegistry.get_engine_cls(model_type, backends[0])
    EngineRegistry.register(model_type, backends, *_PLATFORM)(
        type(theirs.__name__, (theirs,), {"__init__": initialise})
    )


EngineRegistry.register("language_model", _FSDP, *_PLATFORM)(TreeEngine)
_without_the_tree("value_model", _FSDP, "a critic")
with contextlib.suppress(AssertionError):  # by which the registry says that Megatron is not installed
    _without_the_tree("language_model", ["megatron"], "Megatron's engine")
