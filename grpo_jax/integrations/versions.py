"""The trainer versions that the adapters were tested with, and what becomes of the others."""

import re
import warnings
from importlib import metadata
from typing import NamedTuple


class Supported(NamedTuple):
    """The releases from `first` up to `below` get the whole adapter."""

    distribution: str
    first: str
    below: str

    def __str__(self) -> str:
        return f"{self.distribution}>={self.first},<{self.below}"

    @property
    def requirement(self) -> str:
        return f"{self.distribution}>={self.first}"


SUPPORTED = {
    "trl": Supported("trl", "1.20", "1.22"),
    "tunix": Supported("google-tunix", "0.1.8", "0.1.9"),
    "verl": Supported("verl", "0.9.1", "0.10.1"),
}
OLDEST_TRANSFORMERS = "5.9"


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers, so that a pre-release or a local build counts as its release."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def is_at_least(name: str, version: str) -> bool:
    return _release(metadata.version(SUPPORTED[name].distribution)) >= _release(version)


def is_newer(name: str) -> bool:
    """A newer trainer may have changed its objective, so an adapter must only score tokens for it."""
    return is_at_least(name, SUPPORTED[name].below)


def require_transformers() -> None:
    try:
        found = metadata.version("transformers")
    except metadata.PackageNotFoundError:  # a model needs only its interface
        return
    if _release(found) < _release(OLDEST_TRANSFORMERS):
        raise ImportError(
            f"grpo_torch needs transformers>={OLDEST_TRANSFORMERS} to run its models, but {found} is installed. "
            f"Run: pip install 'transformers>={OLDEST_TRANSFORMERS}'"
        )


def require_trainer(name: str) -> None:
    """Raises `ImportError` if this trainer is missing or too old, and warns if it is newer than any that was tested."""
    supported = SUPPORTED[name]
    needs, remedy = f"The {name} adapter needs {supported.requirement}", f"Run: pip install '{supported}'"
    try:
        found = metadata.version(supported.distribution)
    except metadata.PackageNotFoundError:
        raise ImportError(f"{needs}, which is not installed. {remedy}") from None
    if not is_at_least(name, supported.first):
        raise ImportError(f"{needs}, but {found} is installed. {remedy}")
    if is_newer(name):
        warnings.warn(
            f"{supported.distribution} {found} is newer than the versions that the {name} adapter was tested with. "
            "Only the log-probabilities and the entropy come from grpo-loss, and the objective is the trainer's own. "
            f"For the whole adapter, upgrade grpo-loss or run: pip install '{supported}'",
            stacklevel=2,
        )
