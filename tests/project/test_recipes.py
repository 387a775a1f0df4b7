"""The architecture page's recipes, applied as they are written to a copy of the packages."""

import os
import re
import shutil

import pytest
from processes import HELPERS, ROOT, run_all
from twins import BACKENDS, require


def follow(heading, folder):
    for package in ("grpo_jax", "grpo_torch"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    section = (ROOT / "docs/architecture.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    for name, hunk in re.findall(r"^ *```diff\n *--- (\S+)\n(.*?)^ *```", section, re.DOTALL | re.MULTILINE):
        file, lines = folder / name, hunk.splitlines()
        old, new = ("".join(f"{line[1:]}\n" for line in lines if line[:1] != sign) for sign in "+-")
        text = file.read_text() if file.exists() else ""
        assert text.count(old) == 1, f"{name} no longer has:\n{old}"
        file.write_text(text.replace(old, new))


def runnable(backend):
    try:
        require(backend)
    except pytest.skip.Exception:
        return False
    return True


def run_on_the_copy(folder, *arguments):
    (output,) = run_all([[HELPERS / "extended_packages.py", folder, *arguments]], XLA_FLAGS=os.environ.get("XLA_FLAGS"))
    assert "the recipe works" in output


def test_adding_a_surrogate(tmp_path):
    follow("Adding a surrogate", tmp_path)
    run_on_the_copy(tmp_path, "surrogate", *filter(runnable, BACKENDS))


def test_adding_a_backend(tmp_path):
    follow("Adding a backend", tmp_path)
    run_on_the_copy(tmp_path, "backend")
