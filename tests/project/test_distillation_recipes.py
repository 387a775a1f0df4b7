"""The distillation page's table and code, as they are written there, against float64 and TRL's own values."""

import functools
import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from batches import relative_error
from heads import HEAD
from processes import ROOT
from twins import Twin, numpy

import grpo_jax

PAGE = (ROOT / "docs/distillation.md").read_text()
LOW, HIGH = 0.5, 5.0


def section(heading):
    return PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def follow(heading, names):
    names = dict(names)
    for code in re.findall(r"```python\n(.*?)```", section(heading), re.DOTALL):
        exec(code, names)
    return names


@functools.cache
def the_batch():
    return follow("The batch", {})


def function(twin, name):
    heading = {"top_k_loss": "Top-k distillation", "centred_loss": "Score centering"}[name]
    return follow(heading if twin.is_torch else "In JAX", the_batch())[name]


def assert_close(ours, theirs):
    for actual, wanted in zip(ours, theirs, strict=True):
        assert relative_error(numpy(actual), numpy(wanted)) < 2e-5


def kl(logps, other_logps):
    return (logps.exp() * (logps - other_logps)).sum(-1)


MEANINGS = {
    "reverse kl": kl,
    "forward kl": lambda p, q: kl(q, p),
    "mean of d²/2": lambda p, q: (p.exp() * (q - p) ** 2 / 2).sum(),
    "a constant, so it is 0": lambda p, q: 0 * p.sum(),
    "2 × reverse kl": lambda p, q: 2 * kl(p, q),
    "2 × reverse kl − forward kl": lambda p, q: 2 * kl(p, q) - kl(q, p),
}
ROWS = re.findall(r'^\| (`".*) \| `(True|False)` \| (.*) \| (.*) \|$', section("Choosing a KL term"), re.MULTILINE)
TABLE = {
    (estimator, times_ratio == "True"): (value.lower(), slope.lower())
    for estimators, times_ratio, value, slope in ROWS
    for estimator in re.findall(r'"(.*?)"', estimators)
}
ESTIMATED = list(itertools.product(["k1", "k2", "k3", "k1+", "k3+"], [False, True]))


@pytest.mark.parametrize(("estimator", "times_ratio"), [("exact", False), ("exact_forward", False), *ESTIMATED])
def test_the_table_of_kl_terms(estimator, times_ratio):
    """Sequence i draws id i from the same logits, so a mean over the draws is a weighted sum of the sequences."""
    logits, ref_logits, old_logits = np.random.default_rng(0).standard_normal((3, 7), np.float32)
    leaf = torch.tensor(logits).double().requires_grad_()
    p, q, old = (torch.as_tensor(x).double().log_softmax(-1) for x in (leaf, ref_logits, old_logits))
    value, slope = (MEANINGS[cell](p, q) for cell in TABLE[estimator, times_ratio])
    wanted = [value.item(), *torch.autograd.grad(slope, leaf)[0].tolist()]
    given = {"policy_logits": np.tile(logits, (7, 1, 1)), "ref_logits": np.tile(ref_logits, (7, 1, 1))}
    given |= {"action_ids": np.arange(7)[:, None], "beta": 1.0, "denominator": 1}

    def error(sampler, **more):
        result = Twin("native").loss(**given, **more, kl_estimator=estimator, kl_times_ratio=times_ratio)
        assert np.abs(result.grad).max() > 0.1
        return np.abs(numpy(sampler.exp()) @ np.c_[result.per_sequence_kl, result.grad[:, 0]] - wanted).max()

    assert error(p) < 2e-6
    off_policy = error(old, old_logps=numpy(old.float())[:, None])
    assert off_policy < 2e-6 if times_ratio or estimator.startswith("exact") else off_policy > 0.01


def inside(ratio):
    return (ratio >= LOW) & (ratio <= HIGH)


def spread(ids, logps, vocab):
    """The listed probabilities at their places in the vocabulary, and 0 elsewhere."""
    return ((ids[..., None] == torch.arange(vocab)) * logps.double().exp()[..., None]).sum(-2)


def top_k_terms(logps, ids, top):
    q = spread(ids, top, logps.shape[-1])
    return (q * torch.where(q > 0, q.log() - logps, 0)).sum(-1)


def centred_terms(logps, action_ids, old_logps, advantages, ids, top):
    """Sums the mean over the whole vocabulary, for a sampler whose unlisted ids are in proportion to the policy's.

    Where those ids are in the band, the recipe leaves out Σ p·logp, whose gradient at a fixed p is 0.
    """
    p, q = logps.detach().exp(), spread(ids, top, logps.shape[-1])
    rest_ratio = (p * (q == 0)).sum(-1, keepdim=True) / (1 - q.sum(-1, keepdim=True))
    kept, finite = inside(torch.where(q > 0, p / q, rest_ratio)), torch.where(p > 0, logps, 0)
    mean = (p * kept * finite - (p * inside(rest_ratio) * finite).detach()).sum(-1)
    ratio = p.gather(-1, action_ids[..., None])[..., 0] / old_logps.double().exp()
    score = torch.where(inside(ratio), ratio, 0) * finite.gather(-1, action_ids[..., None])[..., 0]
    return -advantages[:, None] * (score - mean)


def distilled(logits, n):
    teacher = n["teacher_hidden"].double() @ n["teacher_weight"].double().T
    return kl((logits / 0.7).log_softmax(-1), (teacher / 0.7).log_softmax(-1))[n["mask"]].mean()


def top_k(logits, n):
    return top_k_terms(logits.log_softmax(-1), n["teacher_ids"], n["teacher_top"]).clamp(min=0)[n["mask"]].mean()


def centred(logits, n):
    given = (n[name] for name in ("ids", "sampler_logps", "advantages", "sampler_ids", "sampler_top"))
    return centred_terms(logits.log_softmax(-1), *given)[n["mask"]].mean()


def sum_of_squares(logits, n):
    return (logits / 0.7).softmax(-1).square().sum(-1) * n["mask"]


RECIPES = {
    "On-policy distillation": distilled,
    "Top-k distillation": top_k,
    "Score centering": centred,
    "The sum of squared probabilities": sum_of_squares,
}


def in_jax(heading, name):
    """A section's calls as they are, on JAX's arrays. The tests on hard input cover JAX's surrogate functions."""
    tensors = {key: x for key, x in the_batch().items() if isinstance(x, torch.Tensor) or key == "batch"}
    arrays = jax.tree.map(lambda x: jnp.asarray(numpy(x)), tensors)
    names = {**{key: getattr(grpo_jax, key) for key in grpo_jax.__all__}, **arrays, "torch": jnp}

    def run(hidden, weight):
        scope = follow(heading, {**names, "hidden": hidden, "weight": weight})
        output = getattr(scope[name], "loss", scope[name])
        return output.sum(), output

    grads, output = jax.jit(jax.grad(run, (0, 1), has_aux=True))(names["hidden"], names["weight"])
    return output, *grads


def in_torch(heading, name):
    names = follow(heading, the_batch())
    output = getattr(names[name], "loss", names[name])
    return output, *torch.autograd.grad(output.sum(), (names["hidden"], names["weight"]))


RUNS = [(heading, in_torch) for heading in RECIPES]
RUNS += [("On-policy distillation", in_jax), ("The sum of squared probabilities", in_jax)]


@pytest.mark.parametrize(("heading", "run"), RUNS)
def test_a_recipe_equals_float64(heading, run):
    names, formula = the_batch(), RECIPES[heading]
    hidden, weight = (names[name].double() for name in HEAD[:2])
    wanted = formula(hidden @ weight.T, names)
    assert_close(run(heading, formula.__name__), [wanted, *torch.autograd.grad(wanted.sum(), (hidden, weight))])


@pytest.fixture
def hard():
    """Each sequence is one token, with something that an engine or a policy may really produce."""
    generator = torch.Generator().manual_seed(0)
    logits, noise = 1.5 * torch.randn(2, 10, 1, 12, generator=generator)
    other = logits + 0.6 * noise
    other[4, 0, 3:] = -torch.inf  # the list holds all of the probability, and ids that have none
    top, ids = other.log_softmax(-1).topk(4)
    action_ids, old_logps = ids[..., 0].clone(), top[..., 0].clone()
    ids[0, 0, 2:], top[0, 0, 2:] = -1, -torch.inf
    ids[1], top[1] = -1, -torch.inf
    top[2, 0, 3] = -9999  # which a server sends for -inf
    logits[2, 0, ids[2, 0, 3]] = -torch.inf
    old_logps[3] = -200  # the ratio overflows
    logits[5, 0, ids[5, 0]] = top[5, 0] + 20  # the policy gives the listed ids more than the other does
    logits[9], top[9], old_logps[9], action_ids[9] = torch.nan, torch.nan, torch.nan, -100
    given = {"policy_logits": logits, "action_ids": action_ids, "old_logps": old_logps, "score_ids": ids}
    given |= {"advantages": torch.linspace(-0.9, 2.1, 10), "completion_mask": torch.arange(10)[:, None] < 9}
    return given, top


def assert_terms(twin, given, terms_of, name, **extras):
    """`terms_of` takes the log-probabilities of the unmasked sequences."""
    logits = given["policy_logits"].double().requires_grad_()
    terms = terms_of(logits[:9].log_softmax(-1))[:, 0]
    arrays = jax.tree.map(numpy, {**given, "extras": extras})
    result = twin.loss(**arrays, surrogate=function(twin, name))
    np.testing.assert_allclose(result.per_sequence_policy, [*numpy(terms), 0], rtol=2e-5, atol=1e-6)
    assert_close([result.grad], torch.autograd.grad(terms.mean(), logits))


def test_top_k_distillation_on_hard_input(portable, hard):
    given, top = hard
    terms_of = functools.partial(top_k_terms, ids=given["score_ids"][:9], top=top[:9])
    assert terms_of(given["policy_logits"][:9].log_softmax(-1))[5] < -0.01
    assert_terms(portable, given, lambda logps: terms_of(logps).clamp(min=0), "top_k_loss", teacher_top=top)


def test_score_centering_on_hard_input(portable, hard):
    given, top = hard
    given["policy_logits"][6, 0, given["action_ids"][6]] = -torch.inf  # the policy rules out the sampled, listed id
    rest = [x[:9] for x in (*map(given.get, ("action_ids", "old_logps", "advantages", "score_ids")), top)]
    extras = {"sampler_top": top, "low": LOW, "high": HIGH}
    assert_terms(portable, given, lambda logps: centred_terms(logps, *rest), "centred_loss", **extras)


def test_a_constant_advantage_moves_only_the_policy_that_is_not_centred():
    """Sequence i draws id i. The ids that the sampler does not list share one ratio, so the centering is exact."""
    twin, p, q = Twin("native"), np.float32([0.1, 0.3, 0.3, 0.2, 0.1]), np.float32([0.5, 0.2, 0.15, 0.1, 0.05])
    given = {"policy_logits": np.tile(np.log(p), (5, 1, 1)), "action_ids": np.arange(5)[:, None], "denominator": 1}
    given |= {"old_logps": np.log(q)[:, None], "advantages": np.ones(5, np.float32), "token_weights": q}
    given |= {"extras": {"sampler_top": np.tile(np.log(q[:2]), (5, 1, 1)), "low": LOW, "high": HIGH}}
    given |= {"score_ids": np.tile([0, 1], (5, 1, 1)), "surrogate": function(twin, "centred_loss")}
    assert np.abs(twin.loss(**given).grad.sum(0)).max() < 1e-6
    given["score_ids"][:], given["extras"]["sampler_top"][:] = -1, -np.inf
    assert np.abs(twin.loss(**given).grad.sum(0)).max() > 0.05


def test_score_centering_equals_trl_s_golden_values(twin):
    """The ratios of sampled ids, of listed ids and of the rest each fall below, inside and above the band."""
    stored = dict(np.load(ROOT / "tests/golden/functions/trl_score_centering.npz"))
    meta, wanted = json.loads(str(stored.pop("meta"))), [stored.pop("loss"), *(stored.pop(f"{x}_grad") for x in HEAD)]
    low, high = (meta["config"][f"vllm_importance_sampling_clip_{end}"] for end in ("min", "max"))
    options = {"extras": {"sampler_top": stored.pop("sampler_top"), "low": low, "high": high}, **meta["options"]}
    result = twin.loss("linear_grpo_loss", HEAD, **stored, **options, surrogate=function(twin, "centred_loss"))
    assert_close([result.loss, *result.grads], wanted)
