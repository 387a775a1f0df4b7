"""Launches, and GPUs and installs that we do not have."""

import os
import sysconfig

import numpy as np
import pytest
import torch
from batches import expected, relative_error
from heads import HEAD, chain, check_head, logits_of, make_case, make_head
from twins import DEVICE, Twin, require

from grpo_torch import kernels
from grpo_torch.sources import head as loops


@pytest.mark.parametrize(
    "view",
    [lambda x: x[1:25].view(4, 6), lambda x: x[:24].view(6, 4).T, lambda x: x.view(4, 12)[:, ::2]],
    ids=["misaligned", "transposed", "gaps"],
)
def test_a_launch_writes_an_output_of_any_layout(view):
    require("triton")
    from grpo_torch.kernels.triton.scale import _rows_launcher

    rows, wanted = torch.arange(24.0, device=DEVICE).view(4, 6), torch.full((48,), -1.0, device=DEVICE)
    actual = wanted.clone()
    _rows_launcher(6).launch(2, rows, rows[::2], rows[1, :2], view(actual))
    view(wanted)[:2] = rows[::2] * rows[1, :2, None]
    assert torch.equal(actual, wanted)


@pytest.mark.parametrize("dtype", [np.float32, None], ids=["float32 weight", "bfloat16 weight"])
def test_the_upstream_gradient_reaches_a_head_with_a_tile_for_each_id(torch_twin, dtype):
    head = make_head(hidden_size=8, vocab=3)
    head |= {name: head[name].astype(dtype) for name in HEAD[1:] if dtype}
    case = make_case(logits_of(head), chunk_tokens=5)
    wanted = chain(head, expected({**case, "policy_logits": logits_of(head)}).grad / 4)
    result = torch_twin.loss("linear_grpo_loss", HEAD, 0.25, **head, **case, num_vocab_tiles=3)
    for actual, exact in zip(result.grads, wanted, strict=True):
        assert relative_error(actual, exact) < 0.012


@pytest.fixture
def backend_on_an_h100(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton").knobs.runtime, "interpret", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    kernels.triton_obstacle.cache_clear()
    yield lambda: kernels.BACKENDS.choose(None, torch.device("cuda", 0))
    kernels.triton_obstacle.cache_clear()


@pytest.mark.parametrize("missing", ["gcc", "CC", "Python.h"])
def test_without_a_c_toolchain_the_portable_backend_runs(backend_on_an_h100, missing, monkeypatch, tmp_path):
    from grpo_jax.semantics.kernels.backends import _warn_once

    monkeypatch.delenv("CC", raising=False)
    if missing == "Python.h":
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: os.fspath(tmp_path))
    else:
        monkeypatch.setenv("PATH" if missing == "gcc" else "CC", os.fspath(tmp_path / "absent"))
    _warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match=f"slower 'native'.*C compiler.*{missing}"):
        assert backend_on_an_h100() == "native"


def test_with_a_c_toolchain_triton_runs(backend_on_an_h100):
    assert backend_on_an_h100() == "triton"


def test_bfloat16_on_a_gpu_before_ampere(monkeypatch):
    """Such a GPU has no bfloat16 matmul with a float32 result."""
    addmm, add_product = torch.addmm, loops.add_product

    def on_an_old_gpu(*arguments, **keywords):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cuda", True)
            patch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
            patch.setattr(torch, "addmm", lambda *operands, beta, out: addmm(*operands, beta=beta, out=out))
            return add_product(*arguments, **keywords)

    monkeypatch.setattr(loops, "add_product", on_an_old_gpu)
    head = make_head()
    check_head(Twin("native"), head, make_case(logits_of(head, False), chunk_tokens=5), float32_logits=True)
