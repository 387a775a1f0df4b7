"""Float64 values, and the parts of verl's FSDP engine that run on a CPU."""

import copy
import functools
from types import SimpleNamespace

import torch
from tensordict import TensorDict
from transformers import AutoConfig, AutoModelForCausalLM
from verl.models.transformers.monkey_patch import patch_forward_with_backends
from verl.trainer.distillation import distillation_ppo_loss
from verl.utils import tensordict_utils, torch_functional
from verl.workers.config import ActorConfig, DistillationConfig, DistillationLossConfig, FSDPEngineConfig
from verl.workers.engine import EngineRegistry

from grpo_jax.integrations.versions import is_at_least

IS_0_10 = is_at_least("verl", "0.10")
V = 97
PROMPTS, RESPONSES = [3, 1, 5, 2], [6, 1, 2, 9]
EACH = torch.tensor([0.5, 1, 2, 1.3])  # a temperature for each sample
FLOOR = -5.0  # which some of the teacher's and of the student's log-probabilities are under
DISTIL = {"distillation_use_topk": True}
EVERYTHING = {**DISTIL, "calculate_entropy": True, "calculate_sum_pi_squared": True}


def exact_scores(logits, labels):
    """A label outside the vocabulary scores 0."""
    logps = logits.double().log_softmax(-1)
    chosen = labels[..., None] == torch.arange(logits.shape[-1])
    return (logps * chosen).sum(-1), -(logps.exp() * logps).sum(-1)


def exact_outputs(logits, labels, batch, floor=None, megatron=False):
    """What an engine should give for this batch, from its packed float64 logits over the temperature."""
    is_set = functools.partial(tensordict_utils.get_non_tensor_data, batch, default=False)
    logps = logits.log_softmax(-1)
    outputs = {} if is_set("distillation_only") else {"log_probs": logps.gather(-1, labels[:, None])[:, 0]}
    if is_set("calculate_entropy"):
        outputs["entropy"] = exact_scores(logits, labels)[1]
    if is_set("calculate_sum_pi_squared"):
        outputs["sum_pi_squared"] = logits.softmax(-1).square().sum(-1)
    if not is_set("distillation_use_topk"):
        return outputs

    ids, teacher = batch["teacher_ids"].values().long(), batch["teacher_logprobs"].values().double()
    known = ids < logits.shape[-1]
    student = logps.gather(-1, ids * known)
    shared = known & ((logps[:, None] > student[..., None]).sum(-1) < ids.shape[-1])
    log_q, log_p = (x.clamp_min(-torch.inf if floor is None else floor) for x in (student, teacher))
    terms = known * log_p.exp() * (log_p - log_q)
    metrics = {
        "student_mass": (known * (log_q if megatron else student).exp()).sum(-1),
        "teacher_mass": (log_p if megatron else teacher).exp().sum(-1),
        "overlap_count": shared.sum(-1),
        "overlap_token_advantage": -(terms * shared).sum(-1) / shared.sum(-1).clamp_min(1),
    }
    metrics = {name: value.detach() if megatron else value for name, value in metrics.items()}
    return {**outputs, "distillation_losses": terms.sum(-1), **metrics}


def as_float64(*tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


def weighted(*scores):
    """A loss in which every value has a slope of its own, which bfloat16 can hold."""
    slopes = [torch.arange(x.numel()).add(7 * i).cos().bfloat16().view(x.shape) for i, x in enumerate(scores)]
    return sum((x.double() * slope).sum() for x, slope in zip(scores, slopes, strict=True))


def assert_near(got, want, tolerance=1e-5):
    """Relative to each wanted tensor's norm, so that zeros never pass."""
    for index, (value, exact) in enumerate(zip(got, want, strict=True)):
        assert value.shape == exact.shape, index
        assert (error := (value - exact).norm() / exact.norm()) < tolerance, (index, error)


def with_gradients(outputs, inputs):
    """The outputs in the order of their names, and then the gradients of a loss that has them all."""
    values = [outputs[name].double() for name in sorted(outputs)]
    return values, torch.autograd.grad(weighted(*values), inputs)


def make_engine(pad_to=None):
    """The class that verl would choose, with the attributes that its two `prepare_` methods read."""
    engine = object.__new__(EngineRegistry.get_engine_cls("language_model", "fsdp"))
    engine.engine_config = FSDPEngineConfig()
    engine.compute_entropy_from_logits = torch_functional.entropy_from_logits
    engine.use_ulysses_sp, engine.pad_to_length, engine.pad_to_length_bucket = False, bool(pad_to), pad_to
    return engine


def tiny_model(kind="llama"):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": V}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, initializer_range=0.2, **sizes, **heads))


def micro_batch(temperature=0.7, **settings):
    torch.manual_seed(1)
    prompts, responses = ([torch.randint(V, (n,)) for n in lengths] for lengths in (PROMPTS, RESPONSES))
    rows = [torch.cat(parts) for parts in zip(prompts, responses, strict=True)]
    ragged = {
        "prompts": prompts,
        "responses": responses,
        "input_ids": rows,
        "position_ids": [torch.arange(len(row)) for row in rows],
        "response_mask": [torch.ones(n) for n in RESPONSES],
        **{name: [torch.randn(n) - 5 for n in RESPONSES] for name in ("old_log_probs", "ref_log_prob")},
        "advantages": [torch.randn(n) for n in RESPONSES],
    }
    batch = TensorDict({k: torch.nested.as_nested_tensor(v, layout=torch.jagged) for k, v in ragged.items()}, [4])
    totals = {"dp_size": 1, "batch_num_tokens": sum(RESPONSES), "global_batch_size": 4}
    tensordict_utils.assign_non_tensor(batch, **totals, **settings)
    if isinstance(temperature, torch.Tensor):
        return batch.set("temperature", temperature)
    tensordict_utils.assign_non_tensor_data(batch, "temperature", temperature)
    return batch


def with_teacher(batch, count=24):
    """A sequence's last position repeats one id, as verl's padding does."""
    rows = [torch.randn(len(row), V).mul(2).log_softmax(-1).topk(count) for row in batch["input_ids"].unbind()]
    for row in rows:
        row.indices[-1] = 0
    batch["teacher_ids"] = torch.nested.as_nested_tensor([row.indices.int() for row in rows], layout=torch.jagged)
    batch["teacher_logprobs"] = torch.nested.as_nested_tensor([row.values for row in rows], layout=torch.jagged)
    return batch


def verls_processor(strategy="fsdp", floor=FLOOR, **settings):
    """As a worker makes it. It is also the loss function."""
    loss = DistillationLossConfig(
        loss_mode="forward_kl_topk", topk=24, log_prob_min_clamp=floor, use_policy_gradient=False, **settings
    )
    actor = ActorConfig(strategy=strategy, rollout_n=1, use_dynamic_bsz=True)
    distillation = DistillationConfig(distillation_loss=loss)
    return functools.partial(distillation_ppo_loss, config=actor, distillation_config=distillation)


def table_outputs(method, engine, table, batch, processor):
    """The FSDP engine's packed outputs, for a model that looks its logits up in `table`."""
    inputs, output_args = engine.prepare_model_inputs(batch)
    outputs = method(engine, SimpleNamespace(logits=table[inputs["input_ids"]]), output_args, batch, processor)
    assert all(torch.equal(value.offsets(), batch["input_ids"].offsets()) for value in outputs.values())
    return {name: value.values() for name, value in outputs.items()}


def exact_table_outputs(table, batch, floor):
    ids, lengths = batch["input_ids"].values(), batch["input_ids"].offsets().diff()
    temperatures = torch.as_tensor(batch["temperature"]).expand(len(lengths)).repeat_interleave(lengths)
    return exact_outputs(table[ids] / temperatures[:, None], ids.roll(-1), batch, floor)


def assert_table_is_exact(method, engine, batch, floor=FLOOR, table=None, over_ranks=lambda gradient: gradient):
    table = (2 * torch.randn(V, V) if table is None else table).requires_grad_()
    (exact,) = as_float64(table)
    got = table_outputs(method, engine, table, batch, verls_processor(floor=floor))
    want = exact_table_outputs(exact, batch, floor)
    assert got.keys() == want.keys()
    (values, (gradient,)), wanted = with_gradients(got, table), with_gradients(want, exact)
    assert_near([*values, over_ranks(gradient)], [*wanted[0], *wanted[1]])


def _gradient(scores, model):
    return torch.cat([x.flatten() for x in torch.autograd.grad(weighted(*scores), list(model.parameters()))])


def assert_engine_is_exact(engine, batch, fused_backend=None):
    """The engine's two `prepare_` methods around a model, against that model in float64 on one sequence at a time."""
    model = tiny_model()
    exact_model, rows = copy.deepcopy(model).double(), batch["input_ids"].unbind()
    temperatures = torch.as_tensor(batch["temperature"]).expand(len(rows))
    logits = torch.cat([exact_model(row[None]).logits[0] / t for row, t in zip(rows, temperatures, strict=True)])
    want = exact_scores(logits, torch.cat(rows).roll(-1))

    if fused_backend:
        model.__class__ = type("Patched", (type(model),), {})  # verl patches the class
        patch_forward_with_backends(model, True, fused_backend)
    inputs, output_args = engine.prepare_model_inputs(batch)
    outputs = engine.prepare_model_outputs(model(**inputs, use_cache=False), output_args, batch, None)
    got = outputs["log_probs"].values(), outputs["entropy"].values()

    # A sequence's last position predicts nothing, and its label depends on the layout.
    kept = torch.cat([torch.arange(len(row)) < len(row) - 1 for row in rows])
    got, want = ([x[kept] for x in scores] for scores in (got, want))
    assert_near([*got, _gradient(got, model)], [*want, _gradient(want, exact_model)])
