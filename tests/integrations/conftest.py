"""Each trainer's tests run in an environment of their own; `.ci/integrations` builds them."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from processes import LIMIT_SECONDS

from grpo_jax.integrations.versions import SUPPORTED

ROOT = Path(__file__).parents[2]

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")


@pytest.fixture
def documented():
    """Gives the blocks of the manual that need this trainer."""

    def blocks(trainer, language="python"):
        pages = "".join(
            page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.exists()
        )
        found = re.findall(rf"<!-- needs: {trainer} -->\n```{language}\n(.*?)```", pages, re.DOTALL)
        assert found, f"The manual has no {language} block for {trainer}."
        return found

    return blocks


@pytest.fixture
def python():
    """Runs a fresh interpreter."""

    def run(*arguments, **env):
        env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/helpers")]), **env}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=LIMIT_SECONDS)

    return run


@pytest.fixture
def pretend_installed(monkeypatch):
    """Makes a trainer report this version, or with None, its absence."""
    real = metadata.version

    def pretend(trainer, version):
        def fake(distribution):
            if distribution != (SUPPORTED[trainer].distribution if trainer in SUPPORTED else trainer):
                return real(distribution)
            if version is None:
                raise metadata.PackageNotFoundError(distribution)
            return version

        monkeypatch.setattr(metadata, "version", fake)

    return pretend
