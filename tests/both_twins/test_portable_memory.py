"""The portable backends work a block of rows at a time, whatever the shape of the batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from batches import assert_same_bits, batch, check, expected, packed, relative_error, without
from torch.utils._python_dispatch import TorchDispatchMode
from twins import Twin
from xla_options import usual_emitters

import grpo_jax
import grpo_torch
from grpo_jax.kernels import xla
from grpo_torch.kernels import native


class LargestAllocation(TorchDispatchMode):
    """The most bytes in any new storage."""

    def __init__(self, *existing):
        super().__init__()
        self.existing, self.bytes = {x.untyped_storage().data_ptr() for x in existing}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        out = function(*arguments, **(keywords or {}))
        for x in torch.utils._pytree.tree_leaves(out):
            if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() not in self.existing:
                self.bytes = max(self.bytes, x.untyped_storage().nbytes())
        return out


@pytest.mark.parametrize("shape", [(1280, 1), (1, 1280), (40, 32), (640, 2)], ids=str)
def test_native_temporaries_stay_within_a_block(shape, monkeypatch):
    monkeypatch.setattr(native, "CPU_BLOCK_ELEMENTS", 1 << 15)
    logits, ids = torch.randn(*shape, 512, requires_grad=True), torch.zeros(shape, dtype=torch.int64)
    with LargestAllocation(logits) as largest:
        loss = grpo_torch.grpo_loss(logits, None, ids, advantages=torch.ones(shape), inplace_backward=True).loss
        (grad,) = torch.autograd.grad(loss, logits)
    assert grad.any() and 1 << 16 < largest.bytes <= 4 << 15 < logits.nbytes / 16


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    ("shape", "scored"), [((8, 256), 256), ((8, 1024), 128), ((1280, 1), 1), ((1, 1531), 1531)], ids=str
)
def test_xla_temporaries_stay_under_half_of_the_scored_logits(shape, scored, dtype):
    def loss(logits, ref_logits, ids):
        options = {"beta": 0.1, "entropy_coef": 0.1, "logits_offset": shape[1] - scored, "backend": "xla"}
        return grpo_jax.grpo_loss(logits, ref_logits, ids, advantages=jnp.ones(len(ids)), **options).loss

    logits, ids = jax.ShapeDtypeStruct((*shape, 32000), dtype), jax.ShapeDtypeStruct((shape[0], scored), jnp.int32)
    step = jax.jit(jax.grad(loss)).lower(logits, logits, ids).compile(usual_emitters())
    assert step.memory_analysis().temp_size_in_bytes <= ids.size * 32000 * logits.dtype.itemsize / 2


@pytest.fixture
def small_blocks(monkeypatch):
    """Returns what sets the elements in a block."""

    def set_to(elements):
        for name in ("CPU_BLOCK_ELEMENTS", "DEVICE_BLOCK_ELEMENTS"):
            monkeypatch.setattr(native, name, elements)
        monkeypatch.setattr(xla, "LEAST_BLOCK_ELEMENTS", elements)
        jax.clear_caches()

    yield set_to
    jax.clear_caches()


@pytest.mark.parametrize("rows", [2, 21], ids=["part of a sequence", "three sequences"])
def test_blocks_that_do_not_divide_the_batch_change_no_bit(portable, small_blocks, rows):
    case = batch((4, 7, 40), entropy_coef=0.1)
    case["completion_mask"][1] = False
    wide = {name: np.pad(case[name], [(0, 0), (3, 1), (0, 0)]) for name in ("policy_logits", "ref_logits")}
    cases = [case, packed(case), {**case, **wide, "logits_offset": 3}]
    whole = [portable.loss(**case) for case in cases]
    small_blocks(40 * rows)
    for case, wanted in zip(cases, whole, strict=True):
        assert_same_bits(check(portable, case), wanted)


def test_xla_s_blocks_under_vmap_and_shard_map(small_blocks):
    small_blocks(80)
    case, mesh = without(batch((2, 5, 40)), "ref_logits", "beta"), jax.make_mesh((1,), ("dp",))
    logits = case.pop("policy_logits")
    gradient = jax.grad(lambda x: Twin("xla").call("grpo_loss", policy_logits=x, **case).loss)
    mapped = jax.shard_map(jax.vmap(gradient), mesh=mesh, in_specs=jax.P("dp"), out_specs=jax.P("dp"))
    stack = jax.device_put(np.stack([logits, 2 * logits]), jax.NamedSharding(mesh, jax.P("dp")))
    wanted = expected({**case, "policy_logits": 2 * logits}).grad
    assert relative_error(np.asarray(jax.jit(mapped)(stack))[1], wanted) < 2e-5
