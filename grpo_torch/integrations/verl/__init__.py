"""verl's FSDP engines on the tree, and all its scoring on this library's kernels. Importing this package installs them.

    actor_rollout_ref.model.external_lib=grpo_torch.integrations.verl

An engine is registered for FSDP and FSDP2. For whatever that leaves to verl, the fused heads, the passes over the
logits and Megatron's vocabulary-parallel functions are replaced. The objective stays verl's.
"""

import importlib

from grpo_jax.integrations.versions import is_at_least, is_newer, require_trainer
from grpo_torch.integrations.verl import fsdp, head, megatron, since_0_10
from grpo_torch.integrations.verl.replacing import find, replace

__all__ = ["linear_cross_entropy", "prepare_model_outputs", "verl_prepare_model_outputs"]

_FSDP_ENGINE = "verl.workers.engine.fsdp.transformer_impl"
_FSDP_OUTPUTS = "FSDPEngineWithLMHead.prepare_model_outputs"

require_trainer("verl")
_IS_0_10 = is_at_least("verl", "0.10")

# An engine's method may gain a step in any release, so a newer verl keeps its methods and gets only the functions.
# The engines come first, because verl must import MindSpeed before anything imports Megatron.
verl_prepare_model_outputs = find(_FSDP_ENGINE, _FSDP_OUTPUTS)
prepare_model_outputs = verl_prepare_model_outputs
if is_newer("verl"):
    replace(_FSDP_ENGINE, "logprobs_from_logits", fsdp.logprobs_from_logits, in_importers=False)
else:
    prepare_model_outputs = replace(_FSDP_ENGINE, _FSDP_OUTPUTS, fsdp.prepare_model_outputs)
    replace(
        "verl.workers.engine.megatron.transformer_impl",
        "MegatronEngineWithLMHead._lm_head_logits_processor",
        since_0_10.process_logits if _IS_0_10 else megatron.process_logits,
    )
    importlib.import_module(f"{__name__}.registry")

linear_cross_entropy = head.linear_cross_entropy
replace(
    "verl.utils.kernel.linear_cross_entropy",
    "linear_cross_entropy",
    since_0_10.linear_cross_entropy if _IS_0_10 else linear_cross_entropy,
)
replace("verl.utils.experimental.torch_functional", "FusedLinearForPPO.forward", head.fused_linear_for_ppo)
for _function in megatron.FUNCTIONS:
    replace("verl.utils.megatron.tensor_parallel", _function.__name__, _function)
