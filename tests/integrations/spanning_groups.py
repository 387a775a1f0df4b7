"""Run by `test_transformers.py` as each of three ranks: with `dp_group`, a group is computed on one of them."""

import copy
import itertools
import sys
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from own_logits import DEVICE, assert_gradients, expected, gradients_of, make_groups, our_loss
from tiny_models import assert_matches, expected_against, tiny_model
from torch.nn.parallel import DistributedDataParallel
from two_ranks import join, leave, shard

from grpo_torch.models import passes

GROUPS = make_groups(prompts=(60, 45, 70, 50), samples=4)
CUTS = [4, 5, 7]  # rows on each rank


def own_part(batch, cuts=CUTS):
    return {name: x.split(cuts)[dist.get_rank()] for name, x in batch.items()}


def over_ranks(result):
    counts = torch.tensor([result.provenance[name] for name in ("model_tokens", "backward_tokens")])
    dist.all_reduce(counts)
    return counts


def check(model, wrap, whole=GROUPS, cuts=CUTS, share=0.7, **keywords):
    """Of the tokens without `dp_group`, less than `share` are computed, or all if that is 1. Returns the warnings."""
    logps, loss, wanted = expected(model.to(DEVICE), whole)
    own, model = own_part(whole, cuts), wrap(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            result = our_loss(model, own, dp_group=dist.group.WORLD, **keywords)
            result.loss.backward()
            assert result.loss.item() == pytest.approx(loss.item(), rel=1e-4)
            torch.testing.assert_close(result.logps.double(), logps.split(cuts)[dist.get_rank()], atol=2e-4, rtol=0)
            assert_gradients(gradients_of(model), wanted, 3e-4)
        at_home = our_loss(model, own, **keywords)
        at_home.loss.backward()
    shares = over_ranks(result) / over_ranks(at_home)
    assert (shares < share).all() if share < 1 else (shares == 1).all(), shares
    return [str(x.message) for x in caught if "cannot move" in str(x.message)]


def with_checkpoints(model):
    model.gradient_checkpointing_enable()
    return model.train()


def check_models(wrap):
    assert not check(with_checkpoints(tiny_model("phi")), wrap)
    assert not check(tiny_model("granite", logits_scaling=3.0), wrap)  # whose first attempt guesses wrong
    assert not check(tiny_model("lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"]), wrap)
    types = {"token_type_ids": 0 * own_part(GROUPS)["input_ids"]}
    assert not check(tiny_model(), wrap, model_inputs=types)


def check_idle_ranks(wrap):
    """First a rank is sent no row, and then a rank owns no scored token."""
    live = GROUPS["advantages"].nonzero()[:, 0]
    other = next(
        x for x in live if GROUPS["attention_mask"][x, :70].sum() != GROUPS["attention_mask"][live[0], :70].sum()
    )
    copies = {name: x[torch.stack([live[0], other] * 3)] for name, x in GROUPS.items()}
    check(tiny_model(), wrap, copies, [2, 2, 2])
    unscored = GROUPS["completion_mask"] & (torch.arange(16, device=DEVICE) > 0)[:, None]
    check(tiny_model(), wrap, {**GROUPS, "completion_mask": unscored}, [1, 8, 7], share=0.99)


def check_references(wrap):
    base, teacher = tiny_model("phi").to(DEVICE), tiny_model("phi", hidden_size=48).to(DEVICE)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    for ref_model, estimator in ((teacher, "exact"), ("base", "k3")):
        model, call = peft.get_peft_model(copy.deepcopy(base), config), {"beta": 0.5, "kl_estimator": estimator}
        wanted = expected_against(base if ref_model == "base" else teacher, model, GROUPS, temperature=0.8, **call)
        model = wrap(model)
        result = our_loss(model, own_part(GROUPS), ref_model=ref_model, dp_group=dist.group.WORLD, **call)
        assert_matches(result, model, wanted)
        assert over_ranks(result)[0] < 0.5 * GROUPS["attention_mask"].sum()


def check_rows_that_stay(wrap):
    adapted = peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    hooked = tiny_model()  # of which only a pass shows that it needs its logits
    hooked.lm_head.register_forward_hook(lambda module, args, logits: logits.sin() * 3)
    for model in (adapted, hooked):
        (said,) = check(model, wrap, share=1)
        assert "it needs its full logits" in said
    assert not check(tiny_model(), wrap, share=1, layout="padded")
    parts = [make_groups(seed, (70, 60)) for seed in range(3)]
    whole = {name: torch.cat([part[name] for part in parts]) for name in GROUPS}
    assert not check(tiny_model(), wrap, whole, [6, 6, 6], share=1)


def scaled_model(learns_its_scale):
    model = tiny_model("granite", logits_scaling=3.0)
    if learns_its_scale:  # which only a pass with a gradient shows
        model.log_scale = torch.nn.Parameter(torch.tensor(0.5))
        model.register_forward_hook(lambda own, _, out: type(out)(logits=out.logits * own.log_scale.exp()))
    return model.to(DEVICE)


def check_ranks_that_guess_apart():
    """Without a wrapper, each rank makes its own passes, and may have met the model's scale before the others."""
    whole = {**GROUPS, "advantages": torch.where(torch.arange(16, device=DEVICE) < 2, 0, GROUPS["advantages"] + 0.1)}
    for learns, evaluates_first, layout in itertools.product((False, True), (False, True), ("tree", "padded")):
        model, own = scaled_model(learns), own_part(whole)
        _, loss, wanted = expected(model, whole)
        ref_model = copy.deepcopy(model)
        for each in (model, ref_model) if evaluates_first and dist.get_rank() == 0 else ():
            with torch.no_grad():
                our_loss(each, own, layout=layout)
        call = {"dp_group": dist.group.WORLD, "layout": layout}
        result = our_loss(model, own, **call)
        result.loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        assert result.loss.item() == pytest.approx(loss.item(), rel=1e-4)
        assert_gradients(gradients_of(model), wanted, 3e-4)
        against_itself = our_loss(model, own, ref_model=ref_model, beta=0.5, **call)
        assert against_itself.loss.item() == pytest.approx(loss.item(), rel=1e-4)


def check_a_routers_loss():
    """Each rank's term is that of its own rows."""
    sizes, own = {"num_experts_per_tok": 2, "num_local_experts": 4}, own_part(GROUPS)
    model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5, **sizes).to(DEVICE)
    wanted = our_loss(model, own, denominator=float(GROUPS["completion_mask"].sum())).loss.detach().cpu()
    dist.all_reduce(wanted)
    with pytest.warns(UserWarning, match="cannot move them to one, because its routers' loss"):
        assert our_loss(model, own, dp_group=dist.group.WORLD).loss.item() == pytest.approx(wanted.item(), rel=1e-4)


if __name__ == "__main__":
    join(int(sys.argv[1]), sys.argv[2], 3)
    passes._WORK_OF_QUEUEING = passes._WORK_OF_QUEUEING_A_HYBRID = 1  # on a GPU, so small a batch would stay
    for wrap in (DistributedDataParallel, shard):
        for case in (check_models, check_idle_ranks, check_references, check_rows_that_stay):
            print(case.__name__, wrap.__name__, flush=True)
            case(wrap)
    check_ranks_that_guess_apart()
    check_a_routers_loss()
    leave()
