"""The trainer: TRL's two loss hooks on the linear head."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import trl
from accelerate.utils import is_peft_model
from torch.distributed.tensor import DTensor

from grpo_torch import linear_grpo_loss, linear_token_logps, linear_token_logps_and_entropy
from grpo_torch.integrations.trl.metrics import loss_metrics
from grpo_torch.integrations.trl.settings import loss_keywords, needs_trl_head, needs_trl_objective

Outputs = dict[str, Any]

_IMAGE_INPUTS = (
    "pixel_values",
    "image_grid_thw",
    "num_images",
    "pixel_attention_mask",
    "spatial_shapes",
    "num_tiles",
    "image_sizes",
    "token_type_ids",
    "mm_token_type_ids",
    "image_position_ids",
)


def _whole(parameter: torch.Tensor | None) -> torch.Tensor | None:
    return parameter.full_tensor() if isinstance(parameter, DTensor) else parameter


class GRPOTrainer(trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the same arguments, loss and metrics, computed by `linear_grpo_loss`.

    A setting that the loss cannot express runs through TRL's own code, with a warning that names it.
    """

    args: Any  # the base class declares both more loosely than it sets them
    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if settings := needs_trl_head(self):
            warnings.warn(f"With {', '.join(settings)}, TRL's own head and loss run, not grpo_torch.", stacklevel=2)
        elif settings := needs_trl_objective(self):
            warnings.warn(
                f"With {', '.join(settings)}, TRL's own objective runs on grpo_torch's log-probabilities.",
                stacklevel=2,
            )

    def _run_with_head(
        self, model: Any, head: Callable[..., Outputs], completion_length: int, model_inputs: dict[str, Any]
    ) -> Outputs:
        """Calls `model` with `head` in place of its own, on the hidden states that score the completion.

        That has to happen inside the model's forward: DDP and FSDP hook its outputs, and FSDP holds the
        head's weight only while it runs.
        """
        inner = self.accelerator.unwrap_model(model)
        inner = inner.get_base_model() if is_peft_model(inner) else inner
        softcap = getattr(inner.config.get_text_config(), "final_logit_softcapping", None)

        def forward(*args: Any, **kwargs: Any) -> Outputs:
            kwargs.pop("labels", None)  # PEFT adds it
            hidden = inner.base_model(*args, **{**kwargs, "use_cache": False}).last_hidden_state
            hidden, layer = hidden[:, -completion_length - 1 : -1], inner.get_output_embeddings()
            weight, bias = _whole(layer.weight), _whole(layer.bias)
            float32 = self.args.cast_lm_head_to_fp32
            with torch.autocast(hidden.device.type, enabled=False) if float32 else nullcontext():
                hidden = hidden.float() if float32 else hidden
                return head(hidden, weight, bias=bias, temperature=self.temperature, softcap=softcap)

        own_forward, inner.forward = inner.forward, forward
        try:
            return model(**model_inputs)
        finally:
            inner.forward = own_forward

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        # TRL's method cuts the batch and its images into parts, and calls this as the model on each.
        def score(labels: torch.Tensor, fused_lm_head: bool, **model_inputs: Any) -> SimpleNamespace:
            ids = labels[:, -logits_to_keep:]

            def head(hidden: torch.Tensor, weight: torch.Tensor, **options: Any) -> Outputs:
                if not compute_entropy:
                    return {"log_probs": linear_token_logps(hidden, weight, ids, ids != -100, **options)}
                options["entropy_bonus"] = bool(self.entropy_coef or self.use_adaptive_entropy)
                logps, entropy = linear_token_logps_and_entropy(hidden, weight, ids, ids != -100, **options)
                return {"log_probs": logps, "entropy": entropy}

            return SimpleNamespace(**self._run_with_head(model, head, logits_to_keep, model_inputs))

        scorer = model if needs_trl_head(self) else score
        return super()._get_per_token_logps_and_entropies(
            scorer, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, *args, **kwargs
        )

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        if needs_trl_head(self) or needs_trl_objective(self):
            return super()._compute_loss(model, inputs)
        mask = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
        keywords = loss_keywords(self, inputs, mask)
        outputs: Outputs = {}

        def head(hidden: torch.Tensor, weight: torch.Tensor, **options: Any) -> Outputs:
            result = linear_grpo_loss(hidden, weight, completion_mask=mask, **keywords, **options)
            totals = {"kl": result.per_sequence_kl, "entropy": result.per_sequence_entropy}
            return {"loss": result.loss, "logps": result.logps, **totals}

        def score(labels: torch.Tensor, fused_lm_head: bool, **model_inputs: Any) -> SimpleNamespace:
            outputs.update(self._run_with_head(model, head, mask.shape[1], model_inputs))
            return SimpleNamespace(log_probs=outputs["logps"])

        # Only for how it prepares the model's inputs; the whole micro-batch is one part.
        super()._get_per_token_logps_and_entropies(
            score,
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
            mask.shape[1],
            **{name: inputs.get(name) for name in _IMAGE_INPUTS},
        )
        for name, value in loss_metrics(self, inputs, outputs, mask).items():
            self._metrics["train" if self.model.training else "eval"][name].append(value)
        return outputs["loss"]
