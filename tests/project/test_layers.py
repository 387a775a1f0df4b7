"""The layers in `docs/architecture.md` are those of the real imports."""

import ast
import graphlib
import re

from processes import ROOT

TWINS, SHARED = ("grpo_jax", "grpo_torch"), "grpo_jax.semantics"
MODELS = "grpo_torch.models", "grpo_jax.models"
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for twin in TWINS
    for path in (ROOT / twin).rglob("*.py")
}


def imported_by(node):
    """Also inside functions, and for type checkers alone."""
    if isinstance(node, ast.ImportFrom):
        assert not node.level
        yield from (name if (name := f"{node.module}.{x.name}") in FILES else node.module for x in node.names)
    elif isinstance(node, ast.Import):
        yield from (x.name for x in node.names)
    else:
        for child in ast.iter_child_nodes(node):
            yield from imported_by(child)


IMPORTS = {name: set(imported_by(ast.parse(path.read_text()))) - {name} for name, path in FILES.items()}


def documented_heights():
    """Each package or module that the table names, with its row from the bottom."""
    table = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    heights = {}
    for height, (place, cell) in enumerate(re.findall(r"^\| (Twin|Shared) \| (.*?) \|", table, re.MULTILINE)[::-1]):
        for name in re.findall(r"`([\w/]+?)/?`", cell):
            paths = [f"{root}.{name.replace('/', '.')}" for root in (TWINS if place == "Twin" else [SHARED])]
            paths = [name.replace("/", ".")] if name.startswith(TWINS) else paths
            paths = [path.removesuffix(".__init__") for path in paths]
            assert FILES.keys() & paths, f"{name} does not exist"
            heights |= dict.fromkeys(paths, height)  # so a row that names one twin counts if it is higher
    return heights


def test_no_module_imports_from_a_higher_layer():
    heights = documented_heights()

    def height(module):
        parent = module.rpartition(".")[0]
        assert module in heights or parent not in (*TWINS, SHARED, *MODELS), f"the table lacks {module}"
        return heights[module] if module in heights else height(parent)

    pairs = [(name, other) for name, others in IMPORTS.items() for other in others & FILES.keys()]
    assert len(pairs) > 500
    assert [pair for pair in pairs if height(pair[0]) < height(pair[1])] == []


def test_adapters_use_only_the_interface_for_running_a_model():
    adapters = [others for name, others in IMPORTS.items() if ".integrations." in name]
    inside = (*(f"{twin}.{package}." for twin in TWINS for package in ("models", "tree")), f"{SHARED}.tree")
    assert all(sum(models in others for others in adapters) > 3 for models in MODELS)
    assert [other for others in adapters for other in others if other.startswith(inside)] == []


def test_the_trl_adapter_imports_nothing_private():
    own, public = "grpo_torch.integrations.trl", {"grpo_torch", MODELS[0], "grpo_jax.integrations.versions"}
    imported = {other for name in FILES if name.startswith(own) for other in IMPORTS[name] & FILES.keys()}
    assert {other for other in imported if not other.startswith(own)} == public


def test_every_imported_module_of_ours_exists():
    assert {other for others in IMPORTS.values() for other in others if other.startswith(TWINS)} <= FILES.keys()


def test_there_is_no_import_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= FILES.keys()


def test_the_shared_code_imports_no_framework():
    imported = {other.partition(".")[0] for name in FILES if name.startswith(SHARED) for other in IMPORTS[name]}
    assert "numpy" in imported and not imported & {"jax", "torch", "triton", "grpo_torch"}
