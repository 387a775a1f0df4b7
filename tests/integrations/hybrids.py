"""A tiny model for each kind of mixer. Their states last, as a random model's would hide one that is lost."""

import tiny_models
import torch
from own_logits import DEVICE, V

DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 32}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 32}
HYBRIDS = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": {**DELTA_NET, **EXPERTS},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "bamba": {"attn_layer_indices": [1], **MAMBA},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 8,
        **MAMBA,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "nemotron_h": {"hybrid_override_pattern": "M*", "num_hidden_layers": None, **NEMOTRON},
}


def with_lasting_states(model):
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-7.0)
        elif name.endswith("conv1d.weight"):
            torch.nn.init.normal_(parameter, std=0.5)
    return model


def hybrid(kind="qwen3_5_text", **settings):
    model = tiny_models.tiny_model(kind, **{"num_hidden_layers": 2, **HYBRIDS[kind], **settings})
    return with_lasting_states(model).to(DEVICE).train()


def forking_at(forks, tail=9, seed=0):
    """One long row, and a row that leaves it at each of these positions. Their ends are scored."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, V - 10, (len(forks) + 1, max(forks) + tail), generator=generator)
    columns, lengths = torch.arange(ids.shape[1]), torch.tensor([*forks, max(forks)])[:, None] + tail
    for row, fork in enumerate(forks):
        ids[row, :fork], ids[row, fork] = ids[-1, :fork], V - 10 + row % 8
    present = columns < lengths
    batch = {
        "input_ids": ids,
        "attention_mask": present.long(),
        "completion_mask": present & (columns > lengths - tail),
    }
    batch["advantages"] = torch.randn(len(ids), generator=generator)
    return {name: value.to(DEVICE) for name, value in batch.items()}
