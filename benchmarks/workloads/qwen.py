"""The model of the whole-step benchmarks: Qwen2.5-0.5B's shape with random weights."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel


class Shape(NamedTuple):
    layers: int = 24
    hidden: int = 896
    intermediate: int = 4864
    heads: int = 14
    kv_heads: int = 2
    vocab: int = 151_936
    batch: int = 16
    prompt: int = 128
    completion: int = 1024


TOY = Shape(2, 64, 128, 4, 2, 1000, 8, 8, 32)


def random_model(s: Shape, dtype: "torch.dtype", device: str, tied: bool = True) -> "PreTrainedModel":
    """The same weights at each call."""
    import torch
    from transformers import AutoModelForCausalLM, Qwen2Config

    config = Qwen2Config(
        vocab_size=s.vocab,
        hidden_size=s.hidden,
        intermediate_size=s.intermediate,
        num_hidden_layers=s.layers,
        num_attention_heads=s.heads,
        num_key_value_heads=s.kv_heads,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).train()
