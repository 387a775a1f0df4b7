"""Our engine beside verl's own, through real updates on gloo ranks. `verl_engine_cases.py` has the cases."""

from pathlib import Path

import pytest
from processes import run_all


@pytest.mark.parametrize(
    ("ranks", "cases"), [(1, "updates losses"), (1, "settings models"), (2, "updates settings models"), (4, "updates")]
)
def test_real_updates(tmp_path, ranks, cases):
    script = Path(__file__).with_name("verl_engine_cases.py")
    commands = [[script, rank, ranks, tmp_path, *cases.split()] for rank in range(ranks)]
    assert all("all cases passed" in output for output in run_all(commands, 400, CUDA_VISIBLE_DEVICES=""))
