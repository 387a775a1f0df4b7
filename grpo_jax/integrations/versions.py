"""The trainer versions that the adapters support. They use private hooks, so the ranges are narrow."""

import re
from importlib import metadata
from typing import NamedTuple


class Supported(NamedTuple):
    distribution: str
    first: str
    below: str

    def __str__(self) -> str:
        return f"{self.distribution}>={self.first},<{self.below}"


SUPPORTED = {
    "trl": Supported("trl", "1.16", "1.17"),
    "tunix": Supported("google-tunix", "0.1.7", "0.1.8"),
    "verl": Supported("verl", "0.9.1", "0.9.2"),
}


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers, so that a pre-release or a local build counts as its release."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def require_trainer(name: str) -> None:
    """Raises `ImportError` unless a supported version of this trainer is installed."""
    supported = SUPPORTED[name]
    needs, remedy = f"The {name} adapter needs {supported}", f"Run: pip install '{supported}'"
    try:
        found = metadata.version(supported.distribution)
    except metadata.PackageNotFoundError:
        raise ImportError(f"{needs}, which is not installed. {remedy}") from None
    if not _release(supported.first) <= _release(found) < _release(supported.below):
        raise ImportError(f"{needs}, but {found} is installed. {remedy}")
