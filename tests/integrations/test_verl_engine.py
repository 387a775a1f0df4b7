"""Our engine beside verl's own, through real updates on gloo ranks. `verl_engine_cases.py` has the cases."""

import importlib
import os
from pathlib import Path

import pytest
import torch
from processes import HELPERS, ROOT, run_all
from verl.workers.engine import EngineRegistry
from verl_helpers import IS_0_10

PATH = os.pathsep.join(map(str, (ROOT, HELPERS, ROOT / "benchmarks", os.environ.get("PYTHONPATH", ""))))
CASES = Path(__file__).with_name("verl_engine_cases.py")


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (1, "fsdp2 updates losses"),
        (2, "fsdp2 updates worker collectives offloading settings models"),
        (2, "fsdp updates offloading settings models"),
        (4, "fsdp2 updates"),
        pytest.param(2, "fsdp2 since_0_10", marks=pytest.mark.skipif(not IS_0_10, reason="needs verl 0.10")),
    ],
)
def test_real_updates(tmp_path, ranks, cases):
    commands = [[CASES, rank, ranks, tmp_path, *cases.split()] for rank in range(ranks)]
    assert all("all cases passed" in output for output in run_all(commands, CUDA_VISIBLE_DEVICES="", PYTHONPATH=PATH))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("cases", ["updates", "settings", "offloading", "models"])
@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp"])
def test_real_updates_on_a_gpu(tmp_path, strategy, cases):
    assert "all cases passed" in run_all([[CASES, 0, 1, tmp_path, strategy, cases]], PYTHONPATH=PATH)[0]


@pytest.mark.parametrize(
    ("model_type", "backend", "cause"),
    [("value_model", "fsdp2", "a critic"), ("language_model", "megatron", "Megatron")],
)
def test_the_other_engines_say_that_they_have_no_tree(monkeypatch, model_type, backend, cause):
    importlib.import_module("grpo_torch.integrations.verl")
    kind = EngineRegistry.get_engine_cls(model_type, backend)
    monkeypatch.setattr(kind.__base__, "__init__", lambda self, config: setattr(self, "config", config))
    with pytest.warns(UserWarning, match=f"runs {cause}.*not on the tree"):
        assert EngineRegistry.new(model_type, backend, config=7).config == 7
    assert kind.__base__.__module__.startswith("verl.")


def test_the_benchmark_runs():
    command = [ROOT / "benchmarks/benchmark_verl_update.py", "--steps", "1", "--cases", "long_prompt_half_silent"]
    assert "gradient norm within" in run_all([command], CUDA_VISIBLE_DEVICES="")[0]
