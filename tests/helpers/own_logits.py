"""`model_grpo_loss` beside float64 arithmetic on the logits that a model gives each row alone."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch.distributed.tensor import DTensor

from grpo_torch.integrations.transformers import model_grpo_loss, model_token_logps

B, PROMPT, T, V = 4, 5, 6, 97
BETA, TEMPERATURE = 0.1, 0.8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False  # which a vision tower's convolution would use in float32


def make_batch(seed=0):
    """Left-padded prompts and ragged completions. The ids avoid the last few, which models use for images."""
    generator = torch.Generator().manual_seed(seed)
    prompt_mask = torch.arange(PROMPT) >= torch.tensor([0, 2, 1, 0])[:, None]
    mask = torch.arange(T) < torch.tensor([6, 1, 4, 3])[:, None]
    batch = {
        "input_ids": torch.randint(3, V - 10, (B, PROMPT + T), generator=generator),
        "attention_mask": torch.cat([prompt_mask, mask], 1).long(),
        "completion_mask": mask,
        "advantages": torch.randn(B, generator=generator),
        "ref_logps": torch.randn(B, T, generator=generator) - 5,
    }
    return {name: value.to(DEVICE) for name, value in batch.items()}


def make_groups(seed=0, prompts=(9, 5, 12), samples=3, longest=11):
    """Groups in shuffled order, whose prompts begin alike and are padded on either side. The second is silent."""
    generator = torch.Generator().manual_seed(seed)
    count, width = len(prompts) * samples, max(prompts)
    ids = torch.randint(3, V - 10, (count, width + longest), generator=generator)
    present = torch.zeros_like(ids)
    texts = torch.randint(3, V - 10, (len(prompts), width), generator=generator)
    texts[:, :2] = texts[0, :2]
    for row in range(count):
        length = prompts[row // samples]
        start = (width - length) * (row % 2)
        ids[row, start : start + length], present[row, start : start + length] = texts[row // samples, :length], 1
    mask = torch.arange(longest) < torch.randint(1, longest + 1, (count, 1), generator=generator)
    present[:, width:] = mask
    advantages = torch.randn(count, generator=generator) * (torch.arange(count) // samples != 1)
    batch = {"input_ids": ids, "attention_mask": present, "completion_mask": mask, "advantages": advantages}
    order = torch.randperm(count, generator=generator)
    return {name: value[order].to(DEVICE) for name, value in batch.items()}


def rows_of_lengths(lengths, seed=0, left=False):
    """Unrelated rows, padded on one side. All but each row's first four tokens are scored."""
    generator, columns = torch.Generator().manual_seed(seed), torch.arange(max(lengths))
    present = columns < torch.tensor(lengths)[:, None]
    present = present.flip(1) if left else present
    batch = {
        "input_ids": torch.randint(3, V - 10, present.shape, generator=generator),
        "attention_mask": present.long(),
        "completion_mask": (present & (present.cumsum(1) > 4))[:, 1:],
        "advantages": torch.randn(len(lengths), generator=generator),
    }
    return {name: value.to(DEVICE) for name, value in batch.items()}


def logps_of(logits, batch, temperature=TEMPERATURE):
    rows = (logits[:, -T - 1 : -1].double() / temperature).log_softmax(-1)
    return torch.where(batch["completion_mask"], rows.gather(-1, batch["input_ids"][:, -T:, None])[..., 0], 0)


def loss_of(logps, batch):
    """On-policy GRPO as a mean over tokens, with the k3 estimate of the KL if the batch has a reference."""
    terms = -batch["advantages"].reshape(len(logps), -1) * (logps - logps.detach()).exp()
    if "ref_logps" in batch:
        gap = batch["ref_logps"] - logps
        terms = terms + BETA * (gap.exp() - gap - 1)
    return terms[batch["completion_mask"].bool()].mean()


def whole(x):
    """Through the host, as `full_tensor()` crashes with gloo on a GPU."""
    if not isinstance(x, DTensor):
        return x
    shards = [None] * x.device_mesh.size()
    torch.distributed.all_gather_object(shards, x.to_local().cpu())
    return torch.cat(shards).to(DEVICE)


def gradients_of(model):
    found = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters() if p.requires_grad]
    model.zero_grad()
    return [whole(g).double() for g in found]


def logps_alone(model, batch, model_inputs=None, temperature=TEMPERATURE):
    """Each row is run by itself, without its padding. `model_inputs` have one entry for each row."""
    input_ids, wanted = batch["input_ids"], batch["completion_mask"].bool()
    present = torch.ones_like(input_ids) if batch.get("attention_mask") is None else batch["attention_mask"]
    rows = [torch.zeros(wanted.shape[1], dtype=torch.float64, device=wanted.device)] * len(wanted)
    for row in sorted(range(len(wanted)), key=lambda row: int(present[row].sum())):  # rotary frequencies only grow
        if wanted[row].any():
            kept = present[row].bool()
            more = {name: x[row, None] for name, x in (model_inputs or {}).items()}
            more = {name: x[:, kept] if x.shape[:2] == (1, len(kept)) else x for name, x in more.items()}
            ids = input_ids[row, kept]
            more |= {"use_cache": False} if hasattr(model, "config") else {}
            logits = model(input_ids=ids[None], attention_mask=torch.ones_like(ids)[None], **more).logits[
                0, -len(ids) :
            ]
            logps = (logits[:-1].double() / temperature).log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
            places = kept.cumsum(0)[-wanted.shape[1] :] - 2
            rows[row] = torch.where(wanted[row], logps[places.clamp(min=0)], 0)
    return torch.stack(rows)


def expected(model, batch, model_inputs=None, dtype=torch.float64):
    """The log-probabilities, the loss and the gradients, from a copy of the model in `dtype`."""
    model = copy.deepcopy(model).to(dtype)
    more = {name: x.to(dtype) if x.is_floating_point() else x for name, x in (model_inputs or {}).items()}
    logps = logps_alone(model, batch, more)
    loss = loss_of(logps, batch)
    loss.backward()
    return logps.detach(), loss.detach(), gradients_of(model)


def our_loss(model, batch, **keywords):
    defaults = {"beta": BETA if "ref_logps" in batch else 0.0, "temperature": TEMPERATURE}
    return model_grpo_loss(model, **batch, **{**defaults, **keywords})


def our_logps(model, batch, **keywords):
    tokens = {name: batch[name] for name in ("input_ids", "attention_mask", "completion_mask")}
    return model_token_logps(model, **tokens, **{"temperature": TEMPERATURE, **keywords})


def assert_gradients(found, wanted, tolerance):
    """Each parameter apart, so that a wrong head cannot hide among the others."""
    largest = max(g.norm() for g in wanted)
    assert largest > 1e-3
    for index, (mine, right) in enumerate(zip(found, wanted, strict=True)):
        assert (mine - right).norm() <= tolerance * (right.norm() + 1e-2 * largest), index


@contextlib.contextmanager
def falls_back(reason):
    """Expects one warning with this reason, or with None, none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(w.message) for w in caught if "full logits" in str(w.message)]
    assert [reason is not None and reason in message for message in messages] == [True] * (reason is not None), messages


def assert_own_logits(model, wanted, batch, reason=None, tolerance=1e-4, **keywords):
    """Twice, as the first call learns the model's tail. `reason` is why the full logits are needed."""
    logps, loss, gradients = wanted
    with falls_back(reason):
        for _ in range(2):
            result = our_loss(model, batch, **keywords)
            result.loss.backward()
            assert ("matmuls" in result.provenance) == (reason is None)
            assert result.loss.item() == pytest.approx(loss.item(), rel=tolerance)
            torch.testing.assert_close(result.logps.double(), logps, atol=2 * tolerance, rtol=tolerance)
            assert_gradients(gradients_of(model), gradients, tolerance)
        loss_of(our_logps(model, batch, **keywords), batch).backward()
        assert_gradients(gradients_of(model), gradients, tolerance)
        with torch.no_grad():
            torch.testing.assert_close(our_logps(model, batch, **keywords), result.logps, atol=1e-5, rtol=0)


def attributes(model):
    """Everything of a model that stepping in might have left changed."""
    return [
        (name, type(module), set(vars(module)), vars(module).get("forward"), len(module._forward_hooks))
        for name, module in model.named_modules()
    ]
