"""`ref_model` and `score_ids` in `model_grpo_loss`, against float64 on the logits that each row gets alone."""

import copy

import peft
import pytest
import tiny_models
import torch
from own_logits import DEVICE, V, falls_back, gradients_of, make_groups
from tiny_models import assert_matches, expected_against
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import CONFIG_MAPPING

from grpo_torch.integrations.transformers import model_grpo_loss

BATCH = make_groups(prompts=(6, 4), longest=5)  # the second group's advantages are 0
TOKENS = {name: x for name, x in BATCH.items() if name != "advantages"}
MASK = BATCH["completion_mask"]
EXACT = {"beta": 0.5, "kl_estimator": "exact"}
each_route = pytest.mark.parametrize("estimator", ["exact", "k3"])


def tiny_model(*args, **settings):
    return tiny_models.tiny_model(*args, **settings).to(DEVICE)


def capped_teacher(**settings):
    return tiny_model("gemma2", hidden_size=48, final_logit_softcapping=2.0, **settings)


def with_lora(base, **settings):
    return peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**{"target_modules": ["q_proj"], **settings}))


def check(teacher, model, batch=BATCH, ref_model=None, tolerance=2e-4, **keywords):
    result = model_grpo_loss(model, **batch, ref_model=ref_model or teacher, **keywords)
    assert_matches(result, model, expected_against(teacher, model, batch, **keywords), tolerance)
    assert all(parameter.grad is None for parameter in teacher.parameters())
    return result


def random_ids(count):
    ids = torch.randint(-1, V, (*MASK.shape, count), generator=torch.Generator().manual_seed(0))
    return ids.to(DEVICE)


def end_to_end(batch, per_token):
    """The same call with `cu_seqlens`."""
    present = batch["attention_mask"].bool()

    def packed(x):
        prompts = x.new_zeros(len(x), present.shape[1] - x.shape[1], *x.shape[2:])
        return torch.cat([prompts, x], 1)[present][None]

    given = {"input_ids": batch["input_ids"], "completion_mask": batch["completion_mask"], **per_token}
    return {name: packed(x) for name, x in given.items()} | {"cu_seqlens": [0, *present.sum(1).cumsum(0).tolist()]}


@pytest.mark.parametrize("estimator", ["exact", "exact_forward", "k3"])
def test_each_model_keeps_its_own_tail(estimator):
    """The first call learns both tails, and so repeats both models' passes."""
    scaled, capped = tiny_model("granite", logits_scaling=3.0), capped_teacher()
    sampling = {"temperature": torch.linspace(0.6, 1.2, len(MASK), device=DEVICE), "logit_scale": 1.5}
    with falls_back(None):
        check(capped, scaled, beta=0.5, kl_estimator=estimator, **sampling)
        check(scaled, capped, beta=0.5, kl_estimator=estimator, **sampling)


@each_route
def test_the_callers_cap_follows_each_models_scale(estimator):
    model, call = tiny_model("phi"), {"beta": 0.5, "kl_estimator": estimator, "softcap": 1.5}
    check(tiny_model("cohere", logit_scale=0.3), model, **call)
    with pytest.raises(ValueError, match=r"(?s)already caps its logits at 2.*ref_model"):
        model_grpo_loss(model, **BATCH, ref_model=capped_teacher(), **call)


def test_distilling_shares_the_tree_and_builds_no_logits():
    class Widest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            for x in tree_leaves(result):
                is_logits = torch.is_tensor(x) and x.shape[-1:] == (V,) and x.shape[:-1] not in ((32,), (48,))
                if is_logits and x.stride(-1):  # neither a transposed weight nor the placeholder
                    self.rows = max(self.rows, x.numel() // V)
            return result

    model, teacher = tiny_model(), tiny_model("phi", hidden_size=48)
    result = check(teacher, model, TOKENS, **EXACT)
    assert [result.provenance[key] for key in ("layout", "ref_layout", "matmuls")] == ["tree", "tree", 4]
    assert not result.advantages.any()
    with Widest() as widest:
        model_grpo_loss(model, **TOKENS, ref_model=teacher, chunk_tokens=4, **EXACT).loss.backward()
    assert 0 < widest.rows <= 4 < MASK.sum()


def test_only_one_model_takes_the_tree():
    plain, recurrent = tiny_model(), tiny_model("mamba")
    for teacher, model, layouts in ((recurrent, plain, ["tree", "padded"]), (plain, recurrent, ["padded", "tree"])):
        result = check(teacher, model, **EXACT)
        assert [result.provenance[key] for key in ("layout", "ref_layout")] == layouts
    with pytest.raises(ValueError, match=r"(?s)layout='tree' cannot run \(Mamba.*ref_model"):
        model_grpo_loss(plain, **BATCH, ref_model=recurrent, layout="tree", **EXACT)


@pytest.mark.parametrize("whose", ["model", "ref_model"])
def test_one_model_needs_its_full_logits(whose):
    odd, capped = tiny_model(), capped_teacher()
    odd.lm_head.register_forward_hook(lambda _, __, logits: logits + logits.sin())
    with falls_back("sin"):
        check(*((capped, odd) if whose == "model" else (odd, capped)), temperature=0.8, **EXACT)


@each_route
def test_supports_and_packed_sequences(estimator):
    model, teacher, call = tiny_model(), capped_teacher(), {"beta": 0.5, "kl_estimator": estimator}
    supports = {"support_ids": torch.rand(*MASK.shape, V, device=DEVICE).topk(7).indices}
    check(teacher, model, **call, **supports)
    result = model_grpo_loss(model, **end_to_end(TOKENS, supports), ref_model=teacher, **call)
    assert_matches(result, model, expected_against(teacher, model, TOKENS, **call, **supports))


@each_route
def test_rows_are_silent_only_without_a_kl_term(estimator):
    model, teacher = tiny_model(), tiny_model("phi")
    for beta in (0.0, torch.tensor(0.5)):
        found = model_grpo_loss(model, **BATCH, ref_model=teacher, beta=beta, kl_estimator=estimator)
        assert_matches(found, model, expected_against(teacher, model, BATCH, beta=float(beta), kl_estimator=estimator))
        is_split = found.provenance["backward_tokens"] < found.provenance["model_tokens"]
        assert DEVICE != "cpu" or is_split == (beta == 0)


def test_a_teacher_in_another_dtype():
    check(tiny_model("phi").bfloat16(), tiny_model(), TOKENS, tolerance=3e-2, **EXACT)


@each_route
def test_vocabularies_of_different_sizes(estimator):
    small, large, call = tiny_model(), tiny_model("phi", vocab_size=V + 7), {"beta": 0.5, "kl_estimator": estimator}
    for teacher, model in ((small, large), (large, small)):
        with pytest.raises(ValueError, match=f"ref_model has .* at most {V}, as vocab_size"):
            model_grpo_loss(model, **BATCH, ref_model=teacher, **call)
        check(teacher, model, vocab_size=V - 2, **call)
    with pytest.raises(ValueError, match=r"ref_model has 20 ids.*share a tokenizer"):
        model_grpo_loss(small, **BATCH, ref_model=tiny_model(vocab_size=20), **call)


@pytest.mark.skipif("inkling_text" not in CONFIG_MAPPING, reason="needs a model that cuts its padding off")
def test_columns_that_a_model_cuts_off_do_not_count():
    cut, small = (
        tiny_model("inkling_text", unpadded_vocab_size=V - 4, **tiny_models.INKLING),
        tiny_model(vocab_size=V - 4),
    )
    check(small, cut, **EXACT)
    check(cut, small, **EXACT)


@pytest.mark.parametrize("estimator", ["exact", "exact_forward", "k3"])
def test_a_fresh_adapter_has_no_kl(estimator):
    model = with_lora(capped_teacher()).train()
    result = model_grpo_loss(model, **TOKENS, ref_model="base", beta=1.0, kl_estimator=estimator, temperature=0.8)
    result.loss.backward()
    assert result.kl == 0 and not any(gradient.any() for gradient in gradients_of(model))
    assert estimator == "k3" or result.provenance["matmuls"] == 3


@pytest.mark.filterwarnings("ignore:.*(full logits|tie_word_embeddings)")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
        peft.LoraConfig(target_modules=["q_proj", "lm_head"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["saved_head", "lora_on_the_head", "prompt"],
)
def test_the_base_of_a_trained_adapter(config):
    base = tiny_model(tie_word_embeddings=True)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    check(base, model, ref_model="base", **EXACT)


def test_the_reference_has_no_dropout():
    teacher = tiny_model("gpt2", resid_pdrop=0.5).train()
    teacher.lm_head.eval()
    modes = [module.training for module in teacher.modules()]
    check(teacher, tiny_model(), **EXACT)
    assert [module.training for module in teacher.modules()] == modes


def unfreeze_a_norm(model):
    model.base_model.model.model.final_layernorm.weight.requires_grad_()


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights='pissa'"),
        ({"init_lora_weights": "olora"}, None, "init_lora_weights='olora'"),
        ({"bias": "all"}, None, "bias='all'"),
        ({"bias": "lora_only"}, lambda model: model.requires_grad_(False), "bias='lora_only'"),
        ({}, unfreeze_a_norm, "final_layernorm.weight is trained"),
        ({}, lambda model: model.merge_adapter(), "merged"),
    ],
)
def test_a_base_that_has_changed_is_refused(settings, change, cause):
    model = with_lora(base := tiny_model("phi"), **settings)
    if change:
        change(model)
    with pytest.raises(ValueError, match=f"ref_model='base'.*{cause}.*a copy of the model"):
        model_grpo_loss(model, **BATCH, ref_model="base", **EXACT)
    assert model_grpo_loss(model, **BATCH, ref_model=base, **EXACT).kl < 1e-6


def test_a_reference_that_follows_the_policy_is_refused():
    edited, plain, partly = tiny_model(), tiny_model(), tiny_model()
    policy = peft.get_peft_model(edited, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    partly.model.layers = plain.model.layers
    for model, ref_model in ((policy, edited), (plain, plain), (plain, partly)):
        with pytest.raises(ValueError, match=r"shares the weights that model trains.*ref_model='base'"):
            model_grpo_loss(model, **BATCH, ref_model=ref_model, **EXACT)


def test_a_reference_may_share_frozen_weights():
    base = tiny_model()
    check(
        base, peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)), **EXACT
    )


def with_unnamed_dropout():
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda norm, _, x: torch.nn.functional.dropout(x, 0.1, norm.training))
    return model


@pytest.mark.parametrize("compared", ["old_logps", "ref_logps", "ref_model"])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tiny_model("gpt2"), r"transformer\.drop\.p is 0\.1"),
        (lambda: tiny_model(attention_dropout=0.2), "attention_dropout is 0.2"),
        (lambda: with_lora(tiny_model(), lora_dropout=0.05), "lora_dropout.default.p is 0.05"),
        (with_unnamed_dropout, "it calls dropout"),
    ],
    ids=["layers", "attention", "lora", "unnamed"],
)
def test_dropout_is_refused_beside_another_pass(make, cause, compared):
    model, other = make().train(), {compared: tiny_model() if compared == "ref_model" else -MASK.float()}
    with pytest.raises(ValueError, match=f"{cause}.*{compared}.*model.eval"):
        model_grpo_loss(model, **BATCH, **other)
    assert model_grpo_loss(model, **BATCH).loss.isfinite()
    assert model_grpo_loss(model.eval(), **BATCH, **other).loss.isfinite()


def test_random_draws_that_change_nothing_are_no_dropout():
    """OPT draws a number for each layer even if it drops none."""
    model = tiny_model("opt", dropout=0.0, init_std=0.2).train()
    old_logps = model_grpo_loss(model, **BATCH).logps
    assert model_grpo_loss(model, **BATCH, old_logps=old_logps).approx_kl == 0


def test_an_error_in_the_bases_pass_leaves_the_model_as_it_was():
    def state():
        modules = [(x.training, vars(x).get("_disable_adapters")) for x in model.modules()]
        return modules, [x.requires_grad for x in model.parameters()]

    def fail(*_):
        raise torch.OutOfMemoryError

    model = with_lora(tiny_model()).train()
    attention = model.base_model.model.model.layers[0].self_attn
    attention.q_proj.lora_A.requires_grad_(False)
    attention.register_forward_hook(fail)
    before = state()
    with pytest.raises(torch.OutOfMemoryError, match="ref_model"):
        model_grpo_loss(model, **BATCH, ref_model="base", **EXACT)
    assert state() == before


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"ref_model": "base"}, ValueError, "get_peft_model"),
        ({"ref_model": "Qwen/Qwen3-8B"}, ValueError, "from_pretrained"),
        ({"ref_model": True}, TypeError, "ref_model must be"),
        ({"ref_model": torch.nn.Linear(1, 1)}, TypeError, "(?s)causal language model.*ref_model"),
        ({"ref_model": "itself", "ref_logps": MASK.float()}, ValueError, "both ref_model and ref_logps"),
        ({"ref_model": "itself", "model_inputs": {"memory": object()}}, ValueError, "'memory'.*may change"),
        ({"ref_logps": MASK.float(), **EXACT}, ValueError, "Pass ref_model in its place"),
        (EXACT, ValueError, "Pass ref_model, or"),
        ({"beta": 0.1}, ValueError, "Pass ref_model or ref_logps"),
        ({"ref_hidden": MASK}, TypeError, "ref_hidden is not a keyword.*ref_model"),
        ({"ref_logits": MASK}, TypeError, "ref_logits is not a keyword.*ref_model"),
        ({"advantages": None}, ValueError, "To distil without them, pass beta"),
    ],
)
def test_bad_input(keywords, error, message):
    model = tiny_model()
    own = {"ref_model": model} if keywords.get("ref_model") == "itself" else {}
    with pytest.raises(error, match=message):
        model_grpo_loss(model, **{**BATCH, **keywords, **own})


def weighted(logp, old_logp, advantage, score_logps, weights, by_token, by_row):
    return -by_row * (weights * score_logps).sum(-1) - by_token * logp


@pytest.mark.parametrize("count", [1, 3, MASK.shape[1]])
def test_score_ids(count):
    model, ids, by_row = tiny_model("granite", logits_scaling=3.0), random_ids(count), 1 + torch.rand(len(MASK), 1)
    extras = {"weights": torch.rand(ids.shape), "by_token": torch.rand(MASK.shape), "by_row": by_row}
    wanted = expected_against(None, model, TOKENS, surrogate=weighted, score_ids=ids, extras=extras)
    assert_matches(model_grpo_loss(model, **TOKENS, surrogate=weighted, score_ids=ids, extras=extras), model, wanted)

    per_token = {"score_ids": ids, **{name: extras[name].to(DEVICE) for name in ("weights", "by_token")}}
    for has_batch_axis in (True, False):
        given = end_to_end(TOKENS, per_token)
        given |= {name: given[name][0] for name in per_token if not has_batch_axis}
        extras = {"weights": given.pop("weights"), "by_token": given.pop("by_token"), "by_row": by_row}
        assert_matches(model_grpo_loss(model, **given, surrogate=weighted, extras=extras), model, wanted)


@pytest.mark.parametrize("scored", [1, len(MASK)])
def test_one_score_id_where_the_packed_shapes_coincide(scored):
    model, ids = tiny_model(), random_ids(1).clamp(min=0)
    batch = {**TOKENS, "completion_mask": MASK & (MASK.flatten().cumsum(0).view_as(MASK) <= scored)}
    extras = {"weights": torch.rand(ids.shape), "by_token": torch.rand(MASK.shape), "by_row": torch.rand(len(MASK), 1)}
    call = {"surrogate": weighted, "score_ids": ids, "extras": extras}
    assert_matches(model_grpo_loss(model, **batch, **call), model, expected_against(None, model, batch, **call))
