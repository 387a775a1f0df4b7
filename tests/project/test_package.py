"""The two packages as a whole, and the code in their docs."""

import doctest
import importlib
import inspect
import re

import pytest
from processes import ROOT, run_all
from twins import require

import grpo_jax
import grpo_torch

ONE_SIDED = {"inplace_backward", "tp_group", "dp_group", "reduce_hidden_grad", "mesh", "logits_spec"}


@pytest.mark.parametrize("name", grpo_torch.__all__)
def test_the_twins_export_the_same_api(name):
    assert [name for name in grpo_jax.__all__ if not name.startswith("model_")] == grpo_torch.__all__
    twins = getattr(grpo_jax, name), getattr(grpo_torch, name)
    if inspect.isfunction(twins[0]):
        one_sided = ONE_SIDED | ({"preflight"} if name.startswith("linear") else set())
        first, second = (
            [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values() if p.name not in one_sided]
            for f in twins
        )
        assert first == second
    else:
        assert (
            twins[0] is twins[1]
            or type(twins[0]) is type(twins[1]) is grpo_jax.semantics.distributed.registry.KernelRegistry
        )


def test_the_version_is_the_changelog_s_latest():
    latest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert grpo_jax.__version__ == grpo_torch.__version__ == latest


def test_the_pallas_kernels_need_no_absl():
    require("pallas")
    program = (
        "import sys; sys.modules.update(absl=None); import grpo_jax, jax.numpy as jnp; "
        "logps = grpo_jax.token_logps(jnp.zeros((1, 4)), jnp.zeros(1, int), backend='pallas'); "
        "print('probability', jnp.exp(logps).round(4))"
    )
    assert "probability [0.25]" in run_all([["-c", program]])[0]


def test_each_twin_works_without_the_other_framework():
    call = "print('ok', g.group_advantages(array([0.0, 1.0]), samples_per_prompt=2).tolist(), g.kernel_registry)"
    programs = [
        "import sys; sys.modules.update(jax=None, triton=None); import grpo_torch as g; "
        f"from torch import tensor as array; {call}",
        f"import sys; sys.modules.update(torch=None); import grpo_jax as g; from jax.numpy import array; {call}",
    ]
    assert all("ok [-1.0, 1.0]" in output for output in run_all([["-c", program] for program in programs]))


def test_an_eager_step_on_a_cpu_imports_no_compiler():
    program = (
        "import sys, torch, grpo_torch; x = torch.zeros(2, 1, 4, requires_grad=True); ones = torch.ones(2); "
        "grpo_torch.grpo_loss(x, None, ones[:, None].long(), advantages=ones).loss.backward(); "
        "print('imported', [name for name in ('torch._dynamo', 'triton', 'jax') if name in sys.modules])"
    )
    assert "imported []" in run_all([["-c", program]])[0]


@pytest.mark.parametrize("package", ["grpo_jax", "grpo_torch"])
@pytest.mark.parametrize("module", ["loss", "logps", "advantages", "tree"])
def test_docstrings(package, module):
    outcome = doctest.testmod(importlib.import_module(f"{package}.{module}"))
    assert outcome.attempted and not outcome.failed


def python_blocks(page):
    """Those that need no trainer; `tests/integrations` runs the others."""
    blocks = re.findall(r"(<!-- needs: \w+ -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for needs, code in blocks if not needs]


PAGES = [page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if python_blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page):
    namespace = {}
    for code in python_blocks(page):
        exec(compile(code, str(page), "exec"), namespace)
    assert any(isinstance(value, grpo_jax.GRPOLossResult) for value in namespace.values())
