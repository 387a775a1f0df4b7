"""The exact KL to a second head, against losses and gradients that TRL 1.20's distillation trainer computed itself."""

import json
from pathlib import Path

import numpy as np
import pytest
from batches import relative_error
from heads import HEAD


@pytest.mark.parametrize("direction", ["reverse", "forward"])
def test_golden(twin, direction):
    stored = dict(np.load(Path(__file__).parents[1] / f"golden/functions/trl_{direction}_kl.npz"))
    options, loss = json.loads(str(stored.pop("meta")))["options"], stored.pop("loss")
    grads = [stored.pop(f"{name}_grad") for name in HEAD]
    result = twin.loss("linear_grpo_loss", HEAD, **stored, **options)
    assert result.loss == pytest.approx(loss, rel=2e-5)
    assert all(relative_error(ours, theirs) < 2e-5 for ours, theirs in zip(result.grads, grads, strict=True))
