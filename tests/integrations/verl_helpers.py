"""Float64 values, and the parts of verl's FSDP engine that run on a CPU."""

import copy

import torch
from tensordict import TensorDict
from transformers import AutoConfig, AutoModelForCausalLM
from verl.models.transformers.monkey_patch import patch_forward_with_backends
from verl.utils import tensordict_utils, torch_functional
from verl.workers.config import FSDPEngineConfig
from verl.workers.engine import EngineRegistry

V = 97
PROMPTS, RESPONSES = [3, 1, 5, 2], [6, 1, 2, 9]


def exact_scores(logits, labels):
    """A label outside the vocabulary scores 0."""
    logps = logits.double().log_softmax(-1)
    chosen = labels[..., None] == torch.arange(logits.shape[-1])
    return (logps * chosen).sum(-1), -(logps.exp() * logps).sum(-1)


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
