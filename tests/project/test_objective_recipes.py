"""The recipes page's code, as it is written there, against a trainer's own values or float64."""

import json
import re

import numpy as np
import pytest
import torch
from batches import relative_error
from processes import ROOT

from grpo_jax.semantics import reference
from grpo_torch import grpo_loss

PAGE = (ROOT / "docs/recipes.md").read_text()


def follow(heading, **replaced):
    """The names that a section defines. It starts from the page's opening code, with some of that replaced."""
    names = {}
    for text in (PAGE, PAGE.split(f"\n## {heading}\n")[1]):
        for code in re.findall(r"```python\n(.*?)```", text.split("\n## ")[0], re.DOTALL):
            exec(code, names)
        names.update(replaced)
    return names


def arrays(names, *wanted):
    return [names[name].detach().numpy() for name in wanted]


def right_loss(names, **options):
    given = {name: value.numpy() for name, value in names["batch"].items()}
    return reference.grpo_loss(policy_logits=names["logits"].detach().numpy(), **{**given, **options})


def assert_loss(names, result, loss, grad):
    assert result.loss.item() == pytest.approx(float(loss), rel=2e-5)
    assert relative_error(torch.autograd.grad(result.loss, names["logits"])[0].numpy(), grad) < 2e-5


@pytest.fixture
def skyrl():
    """A batch whose probabilities have moved far, either way under either sign, and SkyRL's DPPO on it."""
    return dict(np.load(ROOT / "tests/golden/functions/skyrl_dppo.npz"))


@pytest.fixture
def objectives(skyrl):
    given = {name: torch.tensor(value) for name, value in skyrl.items() if name != "meta"}
    return follow(
        "Your own objective",
        B=len(given["advantages"]),
        G=json.loads(str(skyrl["meta"]))["config"]["n_samples_per_prompt"],
        logits=given["policy_logits"].requires_grad_(),
        mask=given["completion_mask"],
        batch={name: given[name] for name in ("action_ids", "completion_mask")},
        sampler_logps=given["old_logps"],
        advantages=given["advantages"],
    )


def test_dppo_equals_skyrl(objectives, skyrl):
    assert_loss(objectives, objectives["dppo"], skyrl["loss"], skyrl["grad"])


@pytest.mark.parametrize(("name", "kl_tau"), [("ipo", 0.0), ("ipo", 0.1), ("icepop", 0.0)])
def test_ipo_and_icepop_equal_their_formulas(objectives, skyrl, name, kl_tau):
    odds, mask = np.exp(skyrl["policy_logits"].astype(np.float64)), skyrl["completion_mask"]
    probabilities, chosen = odds / odds.sum(-1, keepdims=True), np.eye(odds.shape[-1])[skyrl["action_ids"]]
    p, q = (probabilities * chosen).sum(-1), np.exp(skyrl["old_logps"].astype(np.float64))
    kept = np.abs(p - q) <= 0.3 if name == "ipo" else (p / q >= 0.2) & (p / q <= 5)
    assert (mask & ~kept & (p > q)).any() and (mask & ~kept & (p < q)).any()
    policy, share = -skyrl["advantages"][:, None] * kept * p / q, mask / mask.sum()
    loss, slope = policy + kl_tau * np.log(p / q) ** 2, policy + 2 * kl_tau * np.log(p / q)
    result = objectives[name]
    if kl_tau:
        penalised = {"surrogate": objectives["ipo_loss"], "extras": {"eps": 0.3, "kl_tau": kl_tau}}
        result = grpo_loss(objectives["logits"], **objectives["sampled"], **penalised)
    assert_loss(objectives, result, (share * loss).sum(), (share * slope)[..., None] * (chosen - probabilities))


def test_a_dropped_ratio_may_overflow(objectives):
    logp = torch.tensor(-0.1, requires_grad=True)
    for name, extras in {"dppo": (0.2,), "ipo": (0.3, 0.0), "icepop": (0.2, 5.0)}.items():
        loss = objectives[f"{name}_loss"](logp, torch.tensor(-200.0), torch.tensor(1.0), *extras)
        assert loss == 0 and torch.autograd.grad(loss, logp)[0] == 0, name


def test_accumulation_equals_the_whole_batch():
    names = follow("Gradient accumulation")
    advantages, ref_logps, mask = arrays(names, "advantages", "ref_logps", "mask")
    wanted = right_loss(names, advantages=advantages, ref_logps=ref_logps, beta=0.04, return_entropy=True)
    assert relative_error(names["logits"].grad.numpy(), wanted.grad) < 2e-5
    metrics = {name: value.item() for name, value in names["metrics"].items()}
    assert metrics.pop("active_tokens") == mask.sum() and len(metrics) == 5 and all(metrics.values())
    assert metrics == pytest.approx({name: float(getattr(wanted, name)) for name in metrics}, rel=1e-4)
    for name in ("loss", "kl", "entropy"):
        assert sum(getattr(result, name).item() for result in names["results"]) == pytest.approx(
            float(getattr(wanted, name)), rel=1e-4
        )


def test_truncated_and_masked_importance_sampling():
    names = follow("Correcting for the sampler")
    old_logps, sampler_logps, mask, advantages = arrays(names, "old_logps", "sampler_logps", "mask", "advantages")
    ratios = np.where(mask, np.exp(old_logps.astype(np.float64) - sampler_logps), 1)
    products = ratios.prod(1)
    assert ratios.max() > 2 and products.min() < 0.5 and products.max() > 2
    for name, weights in {"tis": ratios.clip(max=2), "mis": products * (products >= 0.5) * (products <= 2)}.items():
        wanted = right_loss(names, advantages=advantages, token_weights=weights)
        assert_loss(names, names[name], wanted.loss, wanted.grad)


def test_a_filtered_sample_is_as_if_it_had_not_been_drawn():
    names = follow("Leaving out a filtered sample")
    keep, rewards, logits = arrays(names, "keep", "rewards", "logits")
    assert not keep.all()
    kept = {name: value.numpy()[keep] for name, value in names["batch"].items()}
    boundaries = [0, *keep.reshape(-1, names["G"]).sum(1).cumsum().tolist()]
    wanted = reference.grpo_loss(policy_logits=logits[keep], **kept, rewards=rewards[keep], group_boundaries=boundaries)
    grad = np.zeros(logits.shape)
    grad[keep] = wanted.grad
    assert_loss(names, names["filtered"], wanted.loss, grad)


def test_score_ids_equal_a_full_log_softmax():
    names = follow("Log-probabilities at score ids")
    logits, actual = names["logits"], names["score_logps"]
    wanted = (logits.double() / 0.7).log_softmax(-1).gather(-1, names["score_ids"]) * names["mask"][..., None]
    np.testing.assert_allclose(actual.detach(), wanted.detach(), atol=1e-5)
    seed = torch.randn(actual.shape)
    ours, theirs = (torch.autograd.grad((x * seed).sum(), logits)[0].numpy() for x in (actual, wanted))
    assert relative_error(ours, theirs) < 2e-5
