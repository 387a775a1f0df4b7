"""Convolutions, delta rules and state spaces on the tree, against float64 on each row alone."""

import copy
import functools
import gc
import io
import sys
from itertools import pairwise

import numpy as np
import peft
import pytest
import torch
import transformers
from hybrids import HYBRIDS, forking_at, hybrid
from own_logits import DEVICE, assert_gradients, attributes, expected, gradients_of, make_groups, our_logps, our_loss
from tiny_models import assert_right
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from grpo_jax.semantics.tree.scheduler import Budget, Cost
from grpo_torch.models import Model, probe_model, read_batch, schedule_rows
from grpo_torch.models.mixers import delta_rule
from grpo_torch.models.mixers.routes import Way

AROUND_CHUNKS = forking_at([1, 2, 63, 64, 65, 127, 128, 130, 131])
GROUPS = make_groups(prompts=(70, 5, 140))
ROUTES = {"qwen3_5_text": "STATES", "qwen3_next": "STATES", "lfm2": "PREDECESSORS"}


def read(model, batch):
    described = Model(model)
    return described, read_batch(described, batch["input_ids"], batch["attention_mask"], batch["completion_mask"])


def ways_of(model):
    return {mixer.route.way for mixer in probe_model(*read(model, GROUPS)).mixers}


@pytest.fixture
def with_rule(monkeypatch):
    """Gives Qwen 3.5 a rule that is made from transformers' own."""

    def make(wrap, **settings):
        model = hybrid(**settings)
        home = sys.modules[type(model).__module__]
        rule = wrap(home.torch_chunk_gated_delta_rule)
        if hasattr(mixer := model.model.layers[0].linear_attn, "chunk_gated_delta_rule"):
            mixer.chunk_gated_delta_rule = rule
        monkeypatch.setattr(home, "torch_chunk_gated_delta_rule", rule)
        delta_rule._switch_global.cache_clear()
        return model

    yield make
    delta_rule._switch_global.cache_clear()


def like_fla(own, calls):
    def rule(*heads, g, beta, cu_seqlens=None, initial_state=None, **options):
        if cu_seqlens is None:
            return own(*heads, g=g, beta=beta, initial_state=initial_state, **options)
        assert len(g) == 1 and (initial_state is None or len(initial_state) == len(cu_seqlens) - 1)
        calls.append(options.pop("cu_seqlens_cpu").diff().tolist())
        outputs, finals = [], []
        for number, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
            *parts, own_g, own_beta = (x[:, start:stop] for x in (*heads, g, beta))
            first = None if initial_state is None else initial_state[number, None]
            output, final = own(*parts, g=own_g, beta=own_beta, initial_state=first, **options)
            outputs.append(output)
            finals.append(final)
        return torch.cat(outputs, 1), torch.cat(finals) if options["output_final_state"] else None

    return rule


@pytest.mark.parametrize("kind", HYBRIDS)
def test_each_hybrid_takes_its_route(kind, monkeypatch):
    if kind == "nemotron_h" and transformers.__version__.startswith("5.9."):  # whose scan reads later chunks
        assert "read later ones" in assert_right(hybrid(kind), AROUND_CHUNKS, "padded").provenance["layout_reason"]
        return
    model = hybrid(kind)
    model.gradient_checkpointing_enable()
    assert_right(model, GROUPS, "tree")
    if kind not in ROUTES:  # where passes are cheap, mixers on whole rows get one for each length
        monkeypatch.setattr("grpo_torch.models.passes.cost_of", lambda *_: Cost(least_tokens=4000))
    assert assert_right(model, AROUND_CHUNKS, "tree").provenance["model_tokens"] == 211
    assert [way.name.endswith(ROUTES.get(kind, "ROWS")) for way in ways_of(model)] == [True]


def test_the_states_of_these_tests_last():
    model = hybrid(layer_types=["linear_attention"] * 2)
    changed = {**GROUPS, "input_ids": GROUPS["input_ids"].clone()}
    changed["input_ids"][:, :64] = 3
    longest = GROUPS["attention_mask"][:, :140].all(1)
    assert (our_logps(model, changed) - our_logps(model, GROUPS))[longest].abs().max() > 0.02


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's calls cost more, so it makes fewer")
def test_a_rule_that_packs_gets_one_call_for_each_depth(with_rule):
    model = with_rule(functools.partial(like_fla, calls=(calls := [])))
    assert_right(model, AROUND_CHUNKS, "tree")
    assert ways_of(model) == {Way.PACKED_STATES}
    for forks, lengths in [
        ([130, 131, 132], [[128], [12, 12, 11, 10 + 4]]),  # short forks add no depth, and the last is padded
        ([64, 200], [[64], [128], [16, 16, 8 + 1]]),
        ([5, 63], [[71, 71, 13 + 4]]),
    ]:
        calls.clear()
        assert_right(model, forking_at(forks), "tree")
        assert [call[1::2] for call in calls] == lengths


@pytest.mark.parametrize("fault", ["ignores the state", "is not reached"])
def test_a_rule_that_cannot_hand_its_state_on_gets_whole_rows(with_rule, monkeypatch, fault):
    model = with_rule(lambda own: lambda *heads, initial_state=None, **options: own(*heads, **options))
    if fault == "is not reached":
        monkeypatch.setattr(delta_rule, "KEYWORD", "another")
    assert_right(model, AROUND_CHUNKS, "tree")
    assert ways_of(model) == {Way.ROWS}


def test_a_bias_before_the_convolution_gets_whole_rows():
    """It begins at 0, so no value shows that the zeros before a row would get it too."""
    model = hybrid("lfm2", conv_bias=True)
    with pytest.warns(UserWarning, match="Lfm2ShortConv runs on whole rows"):
        assert_right(model, GROUPS, "tree")
    assert ways_of(model) == {Way.ROWS}


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "bamba"])
@pytest.mark.parametrize("checkpoints", ["reentrant", "not reentrant", "wrapped"])
def test_checkpoints_keep_their_own_trees(kind, checkpoints):
    """Two calls and a forward pass of the caller's own all wait for one backward pass."""
    model, ids = hybrid(kind), GROUPS["input_ids"][:1]
    model(ids, use_cache=False).logits.mean().backward()
    parts = gradients_of(model), *(expected(model, batch)[2] for batch in (GROUPS, AROUND_CHUNKS))
    if checkpoints == "wrapped":
        apply_activation_checkpointing(model, check_fn=lambda x: type(x).__name__.endswith("DecoderLayer"))
    else:
        model.gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
    before = attributes(model)
    results = [our_loss(model, batch, layout="tree") for batch in (GROUPS, AROUND_CHUNKS)]
    (results[0].loss + model(ids, use_cache=False).logits.mean() + results[1].loss).backward()
    assert_gradients(gradients_of(model), list(map(sum, zip(*parts, strict=True))), 3e-4)
    if checkpoints == "reentrant":  # whose graph holds its arguments to the end
        del results
    assert attributes(model) == before


class CheckpointedAlone(torch.nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.mixer = mixer

    def forward(self, hidden_states, **_):
        return torch.utils.checkpoint.checkpoint(self.mixer, hidden_states, use_reentrant=True)


def test_a_checkpoint_that_the_keywords_do_not_enter():
    model = hybrid("lfm2")
    wanted, layer = expected(model, GROUPS), model.model.layers[0]
    layer.conv = CheckpointedAlone(layer.conv)
    assert (
        "keywords do not reach its checkpoint"
        in assert_right(model, GROUPS, "padded", wanted).provenance["layout_reason"]
    )


def test_the_model_is_as_it_was():
    model, ids = hybrid(), GROUPS["input_ids"][:2, :20]
    before, sampled = attributes(model), model.generate(ids, max_new_tokens=4)
    gc.disable()
    try:
        result = our_loss(model, GROUPS, layout="tree")
        assert attributes(model) == before
    finally:
        gc.enable()
    assert torch.equal(model.generate(ids, max_new_tokens=4), sampled) and result.loss.requires_grad


def test_a_model_can_be_copied_and_saved_while_a_checkpoint_waits():
    model = hybrid("lfm2")
    wanted = expected(model, GROUPS)
    apply_activation_checkpointing(model, check_fn=lambda x: type(x).__name__.endswith("DecoderLayer"))
    result = our_loss(model, GROUPS, layout="tree")
    torch.save(model.model.layers[0].conv, io.BytesIO())
    assert_right(copy.deepcopy(model), GROUPS, "tree", wanted)
    result.loss.backward()
    assert_gradients(gradients_of(model), wanted[2], 3e-4)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "bamba"])
def test_lora_and_its_base(kind):
    base = hybrid(kind)
    targets = [name for name, x in base.model.named_modules() if "in_proj" in name or "q_proj" in name]
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    model.gradient_checkpointing_enable()
    wanted = expected(model, {**GROUPS, "ref_logps": expected(base, GROUPS)[0]})
    assert assert_right(model, GROUPS, "tree", wanted, ref_model="base", beta=0.1).provenance["ref_layout"] == "tree"
    assert [way.name.endswith(ROUTES.get(kind, "ROWS")) for way in ways_of(model)] == [True]


def test_a_routers_loss_counts_shared_tokens_but_the_mixers_do_not():
    model, found = hybrid("qwen3_next", output_router_logits=True, router_aux_loss_coef=0.5), []
    for layout in ("tree", "padded"):
        our_loss(model, GROUPS, layout=layout).loss.backward()
        found.append(gradients_of(model))
    assert_gradients(*found, 3e-4)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "bamba"])
def test_no_token_is_clipped_on_policy_in_bfloat16(kind):
    model = hybrid(kind).bfloat16()
    with torch.no_grad():
        parts = [our_logps(model, {name: x[rows] for name, x in GROUPS.items()}) for rows in np.s_[:1, 1:4, 4:]]
    result = our_loss(model, GROUPS, old_logps=torch.cat(parts), ratio_level="sequence", clip_eps=3e-4)
    assert result.provenance["layout"] == "tree" and result.approx_kl.abs() < 0.02
    assert DEVICE == "cpu" or result.clip_fraction_low == result.clip_fraction_high == 0  # a CPU's bits follow shapes
    assert kind not in ROUTES or Way.ROWS not in ways_of(model)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2"])
def test_compiled(kind):
    torch.compiler.reset()
    model, graphs, counts = hybrid(kind), [], []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, dynamic=True)
    compiled(input_ids=GROUPS["input_ids"][:, :9], use_cache=False)
    for batch in map(make_groups, range(5)):
        assert_right(compiled, batch, "tree", expected(model, batch))
        counts.append(len(graphs))
    assert counts[-1] == counts[-3] > 0


def test_gathered_rows_count_towards_a_budget():
    lengths, counts = GROUPS["attention_mask"].sum(1).cpu().numpy() - 1, {}
    for kind in ("bamba", "lfm2"):
        counts[kind] = len(passes := schedule_rows(*read(hybrid(kind), GROUPS), Budget(320)).live)
        assert kind == "lfm2" or all(len(rows) * lengths[rows].max() <= 320 for rows in passes)
    assert counts["lfm2"] < counts["bamba"]
