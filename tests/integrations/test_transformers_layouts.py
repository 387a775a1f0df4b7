"""Whatever the layout, each row gets what float64 gives it alone."""

import copy

import numpy as np
import pytest
import torch
from families import BATCH, FAMILIES, tiny_model
from own_logits import (
    DEVICE,
    V,
    assert_gradients,
    attributes,
    expected,
    falls_back,
    gradients_of,
    logps_alone,
    make_groups,
    our_logps,
    our_loss,
)
from tiny_models import assert_right
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import grpo_torch
from grpo_torch.integrations.transformers import model_grpo_loss, model_token_logps


def tree_size(batch, rows=slice(None)):
    """Up to each row's last scored token, which predicts nothing."""
    mask = nn.functional.pad(batch["completion_mask"].long(), (batch["input_ids"].shape[1], 0))
    later = mask.flip(1).cumsum(1).flip(1) - mask
    needed = batch["attention_mask"] * (later[:, -batch["input_ids"].shape[1] :] > 0)
    return len(grpo_torch.token_tree(batch["input_ids"][rows], needed[rows]).ids)


@pytest.mark.parametrize("kind", FAMILIES)
def test_families_take_the_tree(kind):
    model = tiny_model(kind).train()
    wanted = expected(model, BATCH)
    model.gradient_checkpointing_enable()
    assert_right(model, BATCH, "tree", wanted)
    assert_right(model, BATCH, "padded", wanted, layout="padded")


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
def test_16_bits_take_the_tree_and_are_as_close_as_the_padded_layout(kind, precision):
    model = tiny_model(kind).to(torch.float32 if precision == "autocast" else getattr(torch, precision))
    wanted, errors = torch.cat([x.flatten() for x in expected(model, BATCH)[2]]), {}
    for layout in ("tree", "padded"):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast"):
            result = our_loss(model, BATCH, layout=layout)
        result.loss.backward()
        errors[layout] = (torch.cat([x.flatten() for x in gradients_of(model)]) - wanted).norm() / wanted.norm()
    assert errors["tree"] < min(2 * errors["padded"] + 0.01, 0.3)


def random_batch(seed):
    """Rows continue earlier ones, so some are equal, some start others, and some share turns."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(rng.integers(1, 9)):
        earlier = rows[rng.integers(len(rows))] if rows and rng.random() < 0.8 else [rng.integers(3, 6)]
        kept = earlier[: rng.choice([len(earlier), rng.integers(1, len(earlier) + 1)])]
        rows.append([*kept, *rng.integers(3, 6, rng.choice([0, 1, 3, 7]))])
    length = max(map(len, rows)) + rng.integers(1, 4)
    ids, present, scored = rng.integers(V, size=(len(rows), length)), *np.zeros((2, len(rows), length), bool)
    for number, row in enumerate(rows):
        columns = np.sort(rng.choice(length, len(row), replace=False))
        ids[number, columns], present[number, columns] = row, True
        scored[number, columns[1:]] = rng.random(len(row) - 1) < rng.choice([0.0, 0.5, 1.0, 1.0])
    advantages = rng.normal(size=len(rows)) * (rng.random(len(rows)) < rng.choice([0.0, 0.6, 0.6, 1.0]))
    arrays = {"input_ids": ids, "attention_mask": present, "completion_mask": scored[:, 1:], "advantages": advantages}
    return {name: torch.as_tensor(x, device=DEVICE) for name, x in arrays.items()}


@pytest.fixture(scope="module")
def windowed():
    return tiny_model("qwen2")


@pytest.mark.parametrize("seed", range(60))
def test_random_batches(windowed, seed):
    batch = random_batch(seed)
    has_gradient = (batch["completion_mask"].any(1) & (batch["advantages"] != 0)).any()
    logps = logps_alone(copy.deepcopy(windowed).double(), batch)
    for layout in ("tree", "padded"):
        result = our_loss(windowed, batch, layout=layout)
        result.loss.backward()
        torch.testing.assert_close(result.logps.double(), logps.detach(), atol=1e-4, rtol=0)
        assert result.per_sequence_active_tokens.tolist() == batch["completion_mask"].sum(1).tolist()
        assert all(parameter.grad is not None for parameter in windowed.parameters())
        if has_gradient:
            assert_gradients(gradients_of(windowed), expected(windowed, batch)[2], 2e-4)
        else:
            assert not any(gradient.any() for gradient in gradients_of(windowed))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU splits only large batches")
def test_the_model_computes_only_what_is_needed():
    model, seen, live = tiny_model(), [], BATCH["advantages"] != 0
    our_loss(model, BATCH)
    model.model.norm.register_forward_hook(lambda _, __, out: seen.append((out.shape[:2].numel(), out.requires_grad)))
    provenance = our_loss(model, BATCH).provenance
    assert seen == [(tree_size(BATCH, ~live), False), (tree_size(BATCH, live), True)]
    assert (provenance["model_tokens"], provenance["backward_tokens"]) == (seen[0][0] + seen[1][0], seen[1][0])
    with_kl = our_loss(model, {**BATCH, "ref_logps": -BATCH["completion_mask"].float()}).provenance
    assert with_kl["model_tokens"] == with_kl["backward_tokens"] == tree_size(BATCH)
    with torch.no_grad():
        assert our_loss(model, BATCH).provenance["backward_tokens"] == 0


def by_token(seed, low=0.0):
    return low + torch.rand(BATCH["completion_mask"].shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def scaled_by_extras(logp, old_logp, advantage, token, row):
    return -(logp - old_logp).exp() * (advantage + 0.1) * token * row


ROWS = torch.arange(9.0, device=DEVICE)
SUPPORTS = (BATCH["input_ids"][:, -11:, None] + 5 * torch.arange(4, device=DEVICE)) % V
KEYWORDS = {
    "rewards": {"advantages": None, "rewards": ROWS.clamp(2, 6), "samples_per_prompt": 3},
    "sequence ratio": {
        "old_logps": -5 * by_token(1),
        "ratio_level": "sequence",
        "normalizer": "per_sequence_then_mean",
    },
    "weights": {"token_weights": by_token(2) * (ROWS[:, None] % 2), "advantages": by_token(3), "return_entropy": True},
    "temperatures": {"temperature": 0.5 + ROWS / 9, "entropy_coef": 0.1, "denominator": 200.0},
    "token temperatures": {"temperature": by_token(4, 0.5), "ref_logps": -by_token(5), "beta": 0.2},
    "function": {"surrogate": scaled_by_extras, "extras": {"token": by_token(6), "row": ROWS}},
    "supports": {"support_ids": SUPPORTS},
    "flat supports": {"support_ids": SUPPORTS.flatten(), "support_offsets": list(range(0, SUPPORTS.numel() + 1, 4))},
}


@pytest.mark.parametrize("name", KEYWORDS)
@pytest.mark.parametrize("head", ["linear", "logits"])
def test_every_field_is_that_of_the_whole_batch(name, head):
    """Against `grpo_loss` on the logits of each row alone."""
    model, keywords = tiny_model(), {"advantages": BATCH["advantages"], **KEYWORDS[name]}
    if head == "logits":
        model.lm_head = type("Head", (nn.Linear,), {"forward": lambda self, x: x @ self.weight.T})(32, V, False, DEVICE)
    logits = []
    for ids, present in zip(BATCH["input_ids"], BATCH["attention_mask"].bool(), strict=True):
        own = model(ids[present][None]).logits[0]
        logits.append(own[(present.cumsum(0)[-11:] - 2).clamp(min=0)])
    mask = BATCH["completion_mask"]
    wanted = grpo_torch.grpo_loss(
        torch.stack(logits), action_ids=BATCH["input_ids"][:, -11:], completion_mask=mask, **keywords
    )
    wanted.loss.backward()
    gradients = gradients_of(model)
    with falls_back("Head" if head == "logits" else None):
        result = model_grpo_loss(model, BATCH["input_ids"], BATCH["attention_mask"], completion_mask=mask, **keywords)
    result.loss.backward()
    assert result.provenance["layout"] == "tree"
    assert_gradients(gradients_of(model), gradients, 2e-4)
    torch.testing.assert_close(
        {**vars(result), "provenance": 0}, {**vars(wanted), "provenance": 0}, atol=1e-4, rtol=1e-4
    )


def packed(batch):
    present = batch["attention_mask"].bool()
    mask = nn.functional.pad(batch["completion_mask"], (present.shape[1] - batch["completion_mask"].shape[1], 0))
    offsets = nn.functional.pad(present.sum(1).cumsum(0), (1, 0))
    return batch["input_ids"][present][None], mask[present][None], offsets


@pytest.mark.parametrize("layout", ["tree", "padded"])
def test_packed_sequences(layout):
    model, (ids, mask, offsets) = tiny_model("granite"), packed(BATCH)
    logps, _, gradients = expected(model, BATCH)
    given = {
        "completion_mask": mask,
        "cu_seqlens": offsets,
        "layout": layout,
        "temperature": torch.full((9,), 0.8, device=DEVICE),
    }
    with torch.no_grad():
        old_logps = model_token_logps(model, ids, **given)
    positions = {"position_ids": torch.cat([torch.arange(n) for n in offsets.diff().tolist()])[None].to(DEVICE)}
    result = model_grpo_loss(
        model, ids, advantages=BATCH["advantages"], old_logps=old_logps, model_inputs=positions, **given
    )
    result.loss.backward()
    torch.testing.assert_close(result.logps[mask].double(), logps[BATCH["completion_mask"]], atol=1e-4, rtol=0)
    assert_gradients(gradients_of(model), gradients, 2e-4)
    with pytest.raises(ValueError, match=r"several sequences.*cu_seqlens"):
        model_token_logps(model, ids, completion_mask=mask, model_inputs=positions)


def test_the_callers_own_positions():
    model, positions = tiny_model("gpt2"), (BATCH["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_right(model, BATCH, "tree", model_inputs={"position_ids": positions})
    own = {"position_ids": 2 * positions + 3}
    result = assert_right(model, BATCH, "padded", expected(model, BATCH, own), model_inputs=own)
    assert "position_ids" in result.provenance["layout_reason"]
    with pytest.raises(ValueError, match=r"layout='tree' cannot run.*position_ids"):
        our_loss(model, BATCH, model_inputs=own, layout="tree")


def test_the_callers_own_mask():
    model, length = tiny_model(), BATCH["input_ids"].shape[1]
    causal = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
    narrow, whole = causal.triu(-3).expand(9, 1, -1, -1), {**BATCH, "attention_mask": None}
    windowed = tiny_model("mistral", num_key_value_heads=1)
    windowed.load_state_dict(model.state_dict())
    assert_right(model, {**BATCH, "attention_mask": narrow}, "padded", expected(windowed, whole))
    with pytest.raises(ValueError, match="hides the token before"):
        our_loss(model, {**BATCH, "attention_mask": causal & BATCH["attention_mask"].bool()[:, None, None]})


@pytest.mark.parametrize("layout", ["tree", "padded"])
@pytest.mark.parametrize(
    ("keywords", "share"),
    [
        ({}, 1.0),
        ({"denominator": 2.0 * int(BATCH["completion_mask"].sum())}, 0.5),
        ({"denominator": 36.0, "normalizer": "per_sequence_then_mean"}, 0.25),
    ],
)
def test_a_routers_loss_is_part_of_the_loss(layout, keywords, share):
    model, present = tiny_model("qwen3_moe", router_aux_loss_coef=0.5), BATCH["attention_mask"]
    without = our_loss(model, BATCH, **keywords)
    assert without.aux_loss is None
    model.config.output_router_logits = True
    aux_loss = model(BATCH["input_ids"], present, position_ids=(present.cumsum(1) - 1).clamp(min=0)).aux_loss
    (wanted := without.loss + 0.5 * share * aux_loss).backward()
    gradients = gradients_of(model)
    result = our_loss(model, BATCH, layout=layout, **keywords)
    result.loss.backward()
    assert (result.loss.item(), result.aux_loss.item()) == pytest.approx((wanted.item(), aux_loss.item()), rel=1e-5)
    assert result.provenance["backward_tokens"] == result.provenance["model_tokens"]
    assert_gradients(gradients_of(model), gradients, 2e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_keeps_its_own_tree(reentrant):
    model, batches = tiny_model("qwen2").train(), [make_groups(seed) for seed in (1, 2)]
    wanted = [a + b for a, b in zip(*(expected(model, batch)[2] for batch in batches), strict=True)]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    before, plain = attributes(model), model(BATCH["input_ids"]).logits
    losses = [our_loss(model, batch).loss for batch in batches]
    assert attributes(model) == before
    assert torch.equal(model(BATCH["input_ids"]).logits, plain)
    sum(losses).backward()
    assert_gradients(gradients_of(model), wanted, 2e-4)


def test_a_checkpoint_around_all_layers_takes_the_padded_layout():
    """The mask would be built again in the backward pass, without the tree."""
    model = tiny_model()
    wanted = expected(model, BATCH)
    model.model = checkpoint_wrapper(model.model)
    assert "checkpoint" in assert_right(model, BATCH, "padded", wanted).provenance["layout_reason"]


def test_a_checkpoint_around_each_layer_takes_the_tree():
    model = tiny_model()
    wanted = expected(model, BATCH)
    model.model.layers = nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    assert_right(model, BATCH, "tree", wanted)


def test_new_lengths_compile_nothing_new():
    torch.compiler.reset()
    model, graphs = tiny_model("qwen2").train(), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, dynamic=True)
    counts = []
    for seed in range(8):
        batch = make_groups(seed)
        assert_right(compiled, batch, "tree", expected(model, batch))
        counts.append(len(graphs))
    assert counts[-1] == counts[-4] > 0


def test_other_models_still_compile_whole():
    model = tiny_model()
    our_loss(model, BATCH)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(BATCH["input_ids"], use_cache=False).logits, model(BATCH["input_ids"]).logits)
    with falls_back("torch.compile"):
        assert_right(compiled, BATCH, "padded", expected(model, BATCH))


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool, torch.bfloat16])
def test_masks_of_any_dtype_and_arguments_on_the_host(dtype):
    model = tiny_model()
    wanted, batch = expected(model, BATCH), {name: x.cpu() for name, x in BATCH.items()}
    batch |= {name: batch[name].to(dtype) for name in ("attention_mask", "completion_mask")}
    assert_right(model, {**batch, "input_ids": BATCH["input_ids"].int()}, "tree", wanted)
    torch.testing.assert_close(our_logps(model, batch).double(), wanted[0].cpu(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("rows", "columns"), [(0, 11), (9, 0)])
def test_nothing_to_score(rows, columns):
    model, batch = tiny_model(), {name: x[:rows] for name, x in BATCH.items()}
    result = our_loss(model, {**batch, "completion_mask": batch["completion_mask"][:, :columns]})
    result.loss.backward()
    assert (result.loss, result.logps.shape) == (0, (rows, columns))
    assert not model.model.norm.weight.grad.any()


def test_the_first_call_may_be_in_inference_mode_and_under_autocast():
    model = tiny_model()
    with torch.autocast(DEVICE, torch.bfloat16):
        with torch.inference_mode():
            old_logps = our_logps(model, BATCH, layout="tree")
        our_loss(model, BATCH, old_logps=old_logps, layout="tree").loss.backward()
    assert_gradients(gradients_of(model), expected(model, BATCH)[2], 0.1)


def test_old_log_probabilities_from_other_batches_clip_nothing():
    model = tiny_model("qwen2").bfloat16()
    with torch.no_grad():
        parts = [
            our_logps(model, {name: x[rows] for name, x in BATCH.items()})
            for rows in (slice(1), slice(1, 4), slice(4, 9))
        ]
    result = our_loss(model, BATCH, old_logps=torch.cat(parts), ratio_level="sequence", clip_eps=3e-4)
    assert result.clip_fraction_low == result.clip_fraction_high == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completion_mask": torch.ones(9, 11)}, "completion_mask is 1 where attention_mask is 0"),
        ({"attention_mask": 2 * BATCH["attention_mask"]}, "attention_mask must hold only 0 and 1"),
        ({"layout": "packed"}, "layout must be"),
        ({"cu_seqlens": [0, 4]}, r"With cu_seqlens.*\[1, N\]"),
        ({"old_logps": torch.zeros(9, 5, device=DEVICE)}, r"old_logps must have shape \[9, 11\]"),
        ({"model_inputs": {"memory": type("MemoryCache", (), {})()}}, "memory, a key-value cache"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        our_loss(tiny_model(), {**BATCH, **change}, check=False)
