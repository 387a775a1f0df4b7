"""GPT-2's architecture for the JAX examples: random or pretrained weights, the forward pass, and sampling."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from counting import COMPLETION_LENGTH, PROMPT_LENGTH

WIDTH, HEADS, LAYERS = 64, 4, 2
# Shapes are static under jit, so a support has room for this many ids, and the sampler keeps no more.
TOP_K = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transformer:
    """Weights under the names that GPT-2 checkpoints use. Without "lm_head.weight" the head is tied."""

    weights: dict[str, jax.Array]
    layers: int = field(metadata={"static": True})
    heads: int = field(metadata={"static": True})

    def forward(
        self, ids: jax.Array, positions: jax.Array, attend: Callable[..., jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """The final hidden states and the output layer. Only `attend` mixes tokens, so these may be a tree."""
        x = self.weights["wte.weight"][ids] + self.weights["wpe.weight"][positions]
        for block in (f"h.{layer}" for layer in range(self.layers)):
            qkv = self._linear(f"{block}.attn.c_attn", self._norm(f"{block}.ln_1", x))
            attended = attend(*jnp.unstack(qkv.reshape(*ids.shape, 3, self.heads, -1), axis=2))
            x += self._linear(f"{block}.attn.c_proj", attended.reshape(x.shape))
            inner = self._linear(f"{block}.mlp.c_fc", self._norm(f"{block}.ln_2", x))
            x += self._linear(f"{block}.mlp.c_proj", jax.nn.gelu(inner))
        return self._norm("ln_f", x), self.head_weight

    def hidden(self, tokens: jax.Array) -> jax.Array:
        """Rows of tokens [B, L] to final hidden states [B, L, H]."""
        return self.forward(tokens, jnp.arange(tokens.shape[1]), partial(jax.nn.dot_product_attention, is_causal=True))[
            0
        ]

    @property
    def head_weight(self) -> jax.Array:
        return self.weights.get("lm_head.weight", self.weights["wte.weight"])

    def head(self, hidden: jax.Array) -> jax.Array:
        return hidden @ self.head_weight.T

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Tokens [B, L] to logits [B, L, V]."""
        return self.head(self.hidden(tokens))

    def _linear(self, name: str, x: jax.Array) -> jax.Array:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=1e-5)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def small_transformer(vocab_size: int, seed: int) -> Transformer:
    """Random weights, just enough of them to learn to count."""
    rng = np.random.default_rng(seed)
    weights = {
        "wte.weight": rng.normal(0, 1, (vocab_size, WIDTH)),
        "wpe.weight": rng.normal(0, 0.3, (PROMPT_LENGTH + COMPLETION_LENGTH, WIDTH)),
        "lm_head.weight": rng.normal(0, (3 * WIDTH) ** -0.5, (vocab_size, WIDTH)),
    }
    widths = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 2), "mlp.c_proj": (2, 1)}
    norms = ["ln_f"]
    for layer in range(LAYERS):
        norms += [f"h.{layer}.ln_1", f"h.{layer}.ln_2"]
        for name, multiples in widths.items():
            rows, columns = (WIDTH * multiple for multiple in multiples)
            weights[f"h.{layer}.{name}.weight"] = rng.normal(0, (3 * rows) ** -0.5, (rows, columns))
            weights[f"h.{layer}.{name}.bias"] = np.zeros(columns)
    for name in norms:
        weights[f"{name}.weight"], weights[f"{name}.bias"] = np.ones(WIDTH), np.zeros(WIDTH)
    return Transformer({name: jnp.asarray(w, jnp.float32) for name, w in weights.items()}, LAYERS, HEADS)


def pretrained(name: str) -> Transformer:
    """A GPT-2 checkpoint from the Hugging Face Hub."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    if (kind := config.get("model_type")) != "gpt2":
        raise SystemExit(f"This example runs GPT-2 models, such as distilbert/distilgpt2; {name} is {kind!r}.")
    weights = {
        key.removeprefix("transformer."): jnp.asarray(value, jnp.float32)
        for key, value in load_file(hf_hub_download(name, "model.safetensors")).items()
        if not key.endswith((".attn.bias", ".attn.masked_bias"))  # Stored causal masks, not parameters.
    }
    return Transformer(weights, config["n_layer"], config["n_head"])


def sample(model: Transformer, prompts: jax.Array, key: jax.Array, vocab_size: int | None = None) -> jax.Array:
    """Prompts followed by sampled completions. Ids from `vocab_size` on are padding and never drawn.

    Sequences this short need no key-value cache.
    """

    def extend(position: jax.Array, tokens: jax.Array) -> jax.Array:
        logits = model.head(model.hidden(tokens[:, :-1])[:, position - 1])
        if vocab_size is not None:
            logits = jnp.where(jnp.arange(logits.shape[-1]) < vocab_size, logits, -jnp.inf)
        drawn = jax.random.categorical(jax.random.fold_in(key, position), logits)
        return tokens.at[:, position].set(drawn)

    tokens = jnp.pad(prompts, ((0, 0), (0, COMPLETION_LENGTH)))
    return jax.lax.fori_loop(PROMPT_LENGTH, tokens.shape[1], extend, tokens)


def sample_top_p(model: Transformer, prompts: jax.Array, key: jax.Array, top_p: float) -> tuple[jax.Array, jax.Array]:
    """`sample` from the likeliest ids that make up `top_p`, or from `TOP_K` of them if those are fewer.

    Also returns these ids, as [B, COMPLETION_LENGTH, K] padded with -1.
    """

    def extend(tokens: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        probabilities = jax.nn.softmax(model.head(model.hidden(tokens[:, :-1])[:, position - 1]))
        ordered, ids = jax.lax.top_k(probabilities, min(TOP_K, probabilities.shape[-1]))
        kept = ordered.cumsum(-1) - ordered < top_p
        rank = jax.random.categorical(jax.random.fold_in(key, position), jnp.log(ordered * kept))
        return tokens.at[:, position].set(ids[jnp.arange(len(ids)), rank]), jnp.where(kept, ids, -1)

    tokens = jnp.pad(prompts, ((0, 0), (0, COMPLETION_LENGTH)))
    tokens, support_ids = jax.lax.scan(extend, tokens, jnp.arange(PROMPT_LENGTH, tokens.shape[1]))
    return tokens, support_ids.swapaxes(0, 1)
