"""Language models for the PyTorch examples, and sampling from them.

A model maps tokens [B, L] to logits [B, L, V], or to the last position's [B, 1, V] with `last_only`. Its
logits are `head(hidden(tokens))`. Given the rows' `tree`, it returns the same from each distinct prefix once.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from counting import COMPLETION_LENGTH, PROMPT_LENGTH
from torch import Tensor, nn

from grpo_torch import TokenTree, tree_attention

WIDTH, HEADS, LAYERS = 64, 4, 2


def attend(qkv: Tensor, tree: TokenTree[Tensor] | None) -> Tensor:
    """[B, L, 3, heads, D] to [B, L, heads, D], or on a tree the same with N in place of B and L."""
    if tree is None:
        return nn.functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True).transpose(1, 2)
    return tree_attention(*qkv.unbind(1), tree)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, tree: TokenTree[Tensor] | None) -> Tensor:
        x = x + self.project(attend(self.qkv(x).unflatten(-1, (3, HEADS, -1)), tree).flatten(-2))
        return x + self.mlp(x)


class SmallTransformer(nn.Module):
    """A causal transformer with random weights, just large enough to learn to count."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH)
        self.positions = nn.Parameter(0.3 * torch.randn(PROMPT_LENGTH + COMPLETION_LENGTH, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocab_size, bias=False)

    def hidden(self, tokens: Tensor, tree: TokenTree[Tensor] | None = None) -> Tensor:
        ids, positions = (tokens, slice(tokens.shape[1])) if tree is None else (tree.ids, tree.positions)
        x = self.embedding(ids) + self.positions[positions]
        for block in self.blocks:
            x = block(x, tree)
        return self.norm(x) if tree is None else self.norm(x)[tree.index]

    def forward(self, tokens: Tensor, tree: TokenTree[Tensor] | None = None, last_only: bool = False) -> Tensor:
        hidden = self.hidden(tokens, tree)
        return self.head(hidden[:, -1:] if last_only else hidden)


class Pretrained(nn.Module):
    """A causal language model from the Hugging Face Hub.

    It computes the rows and ignores a tree, which not every architecture can take. `model_grpo_loss` finds that out.
    """

    def __init__(self, name: str) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.eval()  # Dropout would move the ratio away from 1 before any update.

    @property
    def head(self) -> nn.Linear:
        return self.model.get_output_embeddings()

    def hidden(self, tokens: Tensor, tree: TokenTree[Tensor] | None = None) -> Tensor:
        return self.model.base_model(tokens, use_cache=False).last_hidden_state

    def has_plain_head(self) -> bool:
        """Some models scale or cap their logits, or transform the hidden states once more."""
        tokens = torch.arange(PROMPT_LENGTH)[None]
        return torch.allclose(self(tokens), self.head(self.hidden(tokens)), atol=1e-4)

    def forward(self, tokens: Tensor, tree: TokenTree[Tensor] | None = None, last_only: bool = False) -> Tensor:
        return self.model(tokens, use_cache=False, logits_to_keep=1 if last_only else 0).logits


Model: TypeAlias = SmallTransformer | Pretrained


@torch.no_grad()
def sample(model: Callable[..., Tensor], tokens: Tensor) -> Tensor:
    """Prompts followed by sampled completions. Sequences this short need no key-value cache."""
    for _ in range(COMPLETION_LENGTH):
        probabilities = model(tokens, last_only=True)[:, 0].softmax(-1)
        tokens = torch.cat([tokens, torch.multinomial(probabilities, 1)], dim=1)
    return tokens


@torch.no_grad()
def sample_top_p(model: Model, tokens: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """`sample` from the likeliest ids that make up `top_p`. Also marks them, as [B, COMPLETION_LENGTH, V]."""
    allowed = []
    for _ in range(COMPLETION_LENGTH):
        probabilities = model(tokens, last_only=True)[:, 0].softmax(-1)
        ordered, ids = probabilities.sort(descending=True)
        kept = ordered.cumsum(-1) - ordered < top_p
        allowed.append(kept.scatter(-1, ids, kept))
        tokens = torch.cat([tokens, torch.multinomial(probabilities * allowed[-1], 1)], dim=1)
    return tokens, torch.stack(allowed, dim=1)
