"""A causal language model with Hugging Face's interface and any tail, for tests that run without transformers."""

from typing import NamedTuple

import torch
from own_logits import V
from torch import nn


class Output(NamedTuple):
    logits: torch.Tensor
    hidden: torch.Tensor


class ToyLM(nn.Module):
    def __init__(self, tail=None, dropout=0.0, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix = nn.Embedding(V, width), nn.Linear(width, width)
        self.lm_head, self.dropout = nn.Linear(width, V), nn.Dropout(dropout)
        self.gain = nn.Parameter(torch.ones(()))
        self.tail = tail
        nn.init.normal_(self.lm_head.weight, std=2 / width**0.5)

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, attention_mask=None, logits_to_keep=0):
        states = self.embed(input_ids) if attention_mask is None else self.embed(input_ids) * attention_mask[..., None]
        hidden = self.dropout(self.mix(states.cumsum(1)).tanh())[:, -logits_to_keep:]
        logits = self.lm_head(hidden)
        return Output(logits if self.tail is None else self.tail(logits, hidden, self), hidden)
