"""The manual's recipe for agents and its adapter, as they are written, against each row alone in float64."""

import copy

import pytest
import torch
from tiny_models import tiny_model

HYBRID = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}


def follow(documented, marker, **names):
    (code,) = (block for block in documented("transformers") if marker in block)
    exec(code, names)
    return names


def gradient_of(model):
    return torch.cat([parameter.grad.flatten().double() for parameter in model.parameters()])


def right_gradient(model, rows):
    """Each row is its prompt, its completion and its advantage."""
    exact, total = copy.deepcopy(model).double(), sum(len(completion) for _, completion, _ in rows)
    exact.zero_grad()
    for prompt, completion, advantage in rows:
        logps = exact(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        (-advantage * logps[range(len(completion)), completion].sum() / total).backward()
    return gradient_of(exact)


def test_agents(documented):
    model = tiny_model("llama")
    names = follow(documented, "trajectories", model=model)
    advantages = -(1.5**0.5), 0.0, 1.5**0.5  # of the three rewards, whatever their numbers of turns
    rows = [(*turn, x) for turns, x in zip(names["trajectories"], advantages, strict=True) for turn in turns]
    wanted = right_gradient(model, rows)
    assert (gradient_of(model) - wanted).norm() < 1e-4 * wanted.norm()
    assert names["agent"].provenance["model_tokens"] < sum(len(seen + sampled) for seen, sampled, _ in rows) / 2


@pytest.mark.parametrize("advantages", [[1.0, -2.0, 0.0, 0.0, 0.5, 3.0], [0.0] * 6])
@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("lfm2", HYBRID)])
def test_an_adapter(documented, kind, settings, advantages):
    model = tiny_model(kind, **settings)
    ids = torch.randint(3, 30, (6, 12), generator=torch.Generator().manual_seed(0))
    ids[:, :8] = ids[::2, :8].repeat_interleave(2, 0)
    update = follow(documented, "schedule_rows")["update"]
    loss = update(model, ids, torch.ones(6, 12), torch.ones(6, 4), torch.tensor(advantages), tokens=24)
    wanted = right_gradient(model, [(row[:8], row[8:], x) for row, x in zip(ids.tolist(), advantages, strict=True)])
    assert loss == pytest.approx(-sum(advantages) / 6)
    assert (gradient_of(model) - wanted).norm() <= 1e-4 * wanted.norm()
