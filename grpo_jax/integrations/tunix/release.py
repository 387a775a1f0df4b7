"""Which Tunix is installed."""

from typing import Literal

from grpo_jax.integrations.versions import is_at_least, is_newer

RELEASE: Literal["0.1.7", "0.1.8", "newer"] = (
    "newer" if is_newer("tunix") else "0.1.8" if is_at_least("tunix", "0.1.8") else "0.1.7"
)
