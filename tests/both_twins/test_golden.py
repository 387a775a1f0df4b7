"""Losses and gradients that TRL 1.16.0, verl 0.9.1 and Tunix 0.1.7 computed themselves."""

import json
from pathlib import Path

import numpy as np
import pytest
from batches import packed, relative_error, without

FILES = sorted((Path(__file__).parents[1] / "golden").glob("*.npz"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_golden(twin, path):
    stored = dict(np.load(path))
    meta, loss, grad = json.loads(str(stored.pop("meta"))), stored.pop("loss"), stored.pop("grad")
    mask = stored["completion_mask"] != 0
    if meta["advantage_options"] is not None:
        grouping = {name: stored.pop(name) for name in ("rewards", "group_ids") if name in stored}
        advantages = twin.values("group_advantages", **grouping, **meta["advantage_options"])
        theirs = stored["advantages"].reshape(len(mask), -1)
        np.testing.assert_allclose((advantages[:, None] - theirs) * mask, 0, atol=2e-6)
        stored["advantages"] = advantages
    case = {**stored, **meta["options"]}

    # Each layout is one more compilation in JAX, whose backends share the objective. So those two take turns.
    turn = (FILES.index(path) + (twin.backend == "pallas")) % 2
    # Where there are both, the padded run takes the reference's logits and the packed run its logps.
    if twin.is_torch or turn:
        padded = twin.loss(**(without(case, "ref_logps") if "ref_logits" in case else case))
        assert padded.loss == pytest.approx(loss, rel=2e-5, abs=1e-6) and relative_error(padded.grad, grad) < 2e-5
    if twin.is_torch or not turn:
        flat = twin.loss(**packed(without(case, "ref_logits"), spare=70 - mask.sum()))
        assert flat.loss == pytest.approx(loss, rel=2e-5, abs=1e-6)
        assert relative_error(flat.grad[: mask.sum()], grad[mask]) < 2e-5 and not flat.grad[mask.sum() :].any()


def test_all_files_are_there():
    assert len(FILES) == 18
