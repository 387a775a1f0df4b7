"""verl's engines and a sharded head on gloo ranks, against float64. The adapter is imported after verl."""

import copy
import importlib
import itertools
import sys
import tempfile
import warnings
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from processes import LIMIT_SECONDS
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from verl.models.transformers.monkey_patch import patch_forward_with_backends
from verl.utils import ulysses
from verl.utils.megatron import tensor_parallel
from verl.workers.config import McoreEngineConfig
from verl.workers.engine.megatron import transformer_impl
from verl_helpers import (
    DISTIL,
    EACH,
    EVERYTHING,
    FLOOR,
    IS_0_10,
    V,
    as_float64,
    assert_near,
    assert_table_is_exact,
    exact_outputs,
    exact_scores,
    make_engine,
    micro_batch,
    tiny_model,
    verls_processor,
    weighted,
    with_gradients,
    with_teacher,
)

FUSED_FORWARDS = [
    importlib.import_module(f"verl.models.mcore.model_forward_{name}")
    for name in (["fused"] if IS_0_10 else ["fused", "1f1b_overlap"])
]
adapter = importlib.import_module("grpo_torch.integrations.verl")

PADDED = V + 1  # its halves are odd


def own(x, dim=0):
    return x.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def own_columns(weight):
    group = parallel_state.get_tensor_model_parallel_group()
    return weight.chunk(group.size())[group.rank()]


def summed(x, group=None):
    dist.all_reduce(x, group=group)
    return x


def check_modules_that_came_first_call_ours():
    installed = sys.modules["verl.utils.kernel.linear_cross_entropy"].linear_cross_entropy
    assert installed.__module__ == adapter.__name__
    for module in FUSED_FORWARDS:
        assert module.linear_cross_entropy is installed
    for name in ("log_probs_from_logits", "entropy", "entropy_with_chunking"):
        assert getattr(transformer_impl, f"vocab_parallel_{name}").__module__ == adapter.__name__


def check_head(reduction, tokens):
    """Each rank's gradient of the hidden states is the part that flows through its own columns."""
    hidden, weight, labels = torch.randn(tokens, 16), torch.randn(PADDED, 16), torch.randint(PADDED, (tokens,))
    labels[:4] = torch.tensor([-100, PADDED, 0, PADDED - 1])
    (logits,) = as_float64(hidden.double() @ weight.double().T)
    logps, entropy = exact_scores(logits / 0.7, labels)
    want = logps if reduction == "none" else getattr(logps, reduction)(), entropy
    by_logit = own(torch.autograd.grad(weighted(*want), logits)[0], 1)

    inputs = hidden.requires_grad_(), own(weight).requires_grad_()
    got = adapter.linear_cross_entropy(*inputs, labels, 0.7, reduction, dist.group.WORLD)
    gradients = by_logit @ own(weight).double(), by_logit.T @ hidden.double()
    assert_near([*got, *torch.autograd.grad(weighted(*got), inputs)], [*want, *gradients])


def check_no_group_is_this_rank_alone():
    hidden, weight, labels = torch.randn(6, 16) + dist.get_rank(), torch.randn(V, 16), torch.randint(V, (6,))
    assert_near(adapter.linear_cross_entropy(hidden, weight, labels), exact_scores(hidden @ weight.T, labels))


def check_dtensor_weight(weight_shards, weight):
    hidden, labels = torch.randn(6, 16, requires_grad=True), torch.tensor([0, 1, 48, 49, V - 1, V])
    exact = as_float64(hidden, weight)
    want = exact_scores(exact[0] @ exact[1].T, labels)
    got = adapter.linear_cross_entropy(hidden, weight_shards, labels, 1.0, "none", dist.group.WORLD)
    by_hidden, by_weight = torch.autograd.grad(weighted(*got), (hidden, weight_shards))
    assert_near(
        [*got, summed(by_hidden), by_weight.full_tensor()], [*want, *torch.autograd.grad(weighted(*want), exact)]
    )
    with pytest.raises(TypeError, match="weight is a DTensor"):  # such as FSDP's, whose ranks hold other tokens
        adapter.linear_cross_entropy(hidden, weight_shards, labels)


def check_functions(dtype):
    logits, labels = torch.randn(2, 5, PADDED).mul(3).to(dtype), torch.randint(PADDED, (2, 5))
    labels[0, 0] = -100
    (exact,) = as_float64(logits)
    logps, entropy = exact_scores(exact, labels)
    shard = own(logits, -1).clone().requires_grad_()
    got = (
        tensor_parallel.vocab_parallel_entropy(shard),
        tensor_parallel.vocab_parallel_entropy_with_chunking(shard, chunk_size=2),
        tensor_parallel.vocab_parallel_log_probs_from_logits(shard, labels),
    )
    assert [x.dtype for x in got] == [dtype, torch.float32, torch.float32]
    assert_near(got[1:], (entropy, logps))
    for value, want in zip(got, (entropy, entropy, logps), strict=True):
        (gradient,) = torch.autograd.grad(weighted(want), exact, retain_graph=True)
        tolerance = 1e-5 if dtype == torch.float32 else 1e-2
        assert_near([value, *torch.autograd.grad(weighted(value), shard)], [want, own(gradient, -1)], tolerance)
    assert torch.equal(shard, own(logits, -1))


class Model(torch.nn.Module):
    """An embedding and this rank's rows of a head, called as Megatron's `GPTModel` is, which needs a GPU."""

    pre_process = post_process = True
    config = SimpleNamespace(fp8=None, fp4=None, sequence_parallel=True)
    _verl_fused_forward_mode = "hook"

    def __init__(self, embedding, weight):
        super().__init__()
        self.embedding, self.weight = torch.nn.Parameter(embedding), torch.nn.Parameter(own_columns(weight))

    def forward(self, input_ids, labels=None, output_processor=None, output_processor_context=None, **_):
        hidden = self.embedding[input_ids]
        if output_processor is None:
            return hidden @ self.weight.T
        return output_processor(
            hidden_states=own(hidden.transpose(0, 1)),
            output_layer=self,
            output_weight=None,
            labels=labels,
            context=output_processor_context,
            config=self.config,
        )


def forward_step(model, batch, processor=None, **settings):
    engine = object.__new__(transformer_impl.MegatronEngineWithLMHead)
    engine.engine_config, engine.enable_routing_replay = McoreEngineConfig(**settings), False
    engine.tf_config = Model.config
    engine.model_config = SimpleNamespace(
        hf_config=SimpleNamespace(architectures=["LlamaForCausalLM"]),
        tokenizer=SimpleNamespace(pad_token_id=0),
        mtp=SimpleNamespace(enable=False),
    )
    batch["loss_mask"] = batch["response_mask"]
    return engine.forward_step(iter([batch]), model, processor, print)[0]


def check_engine(batch, floor=FLOOR, **settings):
    model = Model(embedding := torch.randn(V, 16), weight := torch.randn(PADDED, 16) / 2)
    outputs = forward_step(model, batch, verls_processor("megatron", floor), **settings)

    ids, lengths = batch["input_ids"].values(), batch["input_ids"].offsets().diff()
    temperatures = torch.as_tensor(batch["temperature"]).expand(len(lengths)).repeat_interleave(lengths)
    exact = as_float64(embedding, weight)
    want = exact_outputs(exact[0][ids] @ exact[1].T / temperatures[:, None], ids.roll(-1), batch, floor, megatron=True)
    assert {name: x.requires_grad for name, x in outputs.items()} == {name: x.requires_grad for name, x in want.items()}

    # A sequence's last position predicts nothing, and its label depends on the layout.
    kept = torch.cat([torch.arange(length) < length - 1 for length in lengths])
    got, gradients = with_gradients({name: x.values()[kept] for name, x in outputs.items()}, list(model.parameters()))
    want, wanted = with_gradients({name: x[kept] for name, x in want.items()}, exact)
    by_weight = summed(gradients[1], parallel_state.get_context_parallel_group())
    assert_near([*got, summed(gradients[0]), by_weight], [*want, wanted[0], own_columns(wanted[1])])


def check_distillation():
    """verl's own method must meet the same float64 values, which shows that they follow its definitions."""
    for packed in (True, False):
        check_engine(micro_batch(EACH, calculate_sum_pi_squared=True), use_remove_padding=packed)
    if IS_0_10:  # whose Megatron engine keeps its own distillation
        return
    engine = transformer_impl.MegatronEngineWithLMHead
    ours = engine._lm_head_logits_processor
    for method, packed, floor in itertools.product([ours, ours.verl_function], [True, False], [FLOOR, None]):
        with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
            patch.setattr(engine, "_lm_head_logits_processor", method)
            for more in ({"calculate_entropy": True}, {"distillation_only": True}):
                check_engine(with_teacher(micro_batch(EACH, **DISTIL, **more)), floor, use_remove_padding=packed)
    for packed in (True, False):
        check_engine(with_teacher(micro_batch(EACH, **EVERYTHING)), use_remove_padding=packed)
    check_engine(with_teacher(micro_batch(**DISTIL, forced_max_seqlen=16)), use_remove_padding=False)
    check_engine(with_teacher(micro_batch(**DISTIL), count=60))  # more than a shard has
    batch = with_teacher(micro_batch(**DISTIL))
    batch["teacher_ids"].values()[:, 1] = PADDED + 3
    check_engine(batch)


def check_a_users_logits_processor():
    def total(student_logits, data, data_format, **_):
        return {"total": summed(student_logits.detach().sum(-1))}

    batch, embedding, weight = micro_batch(0.7, **DISTIL), torch.randn(V, 16), torch.randn(PADDED, 16)
    cause = "With distillation_use_topk" if IS_0_10 else "a logits processor other than verl's"
    with pytest.warns(UserWarning, match=f"{cause}, verl's own code"):
        outputs = forward_step(Model(embedding, weight), batch, total)
    logits = embedding[batch["input_ids"].values()].double() @ weight.double().T / 0.7
    assert_near([outputs["total"].values()], [logits.sum(-1)])


def check_both_scores_take_one_collective(patch):
    """Also the entropy's dtype, which in verl depends on the chunking option."""
    collectives, all_gather = [], dist.all_gather
    patch.setattr(dist, "all_gather", lambda *args, **kwargs: collectives.append(all_gather(*args, **kwargs)))
    patch.delattr(dist, "all_reduce")
    for chunking, dtype in [(False, torch.bfloat16), (True, torch.float32)]:
        model = Model(torch.randn(V, 16), torch.randn(PADDED, 16)).bfloat16()
        outputs = forward_step(model, micro_batch(calculate_entropy=True), entropy_from_logits_with_chunking=chunking)
        assert (outputs["log_probs"].dtype, outputs["entropy"].dtype) == (torch.float32, dtype)
    assert len(collectives) == 2 * (dist.get_world_size() > 1)


def check_ulysses():
    """The FSDP engine on a model without attention. Each rank has a part of the tokens, temperatures and teacher."""
    engine = make_engine()
    engine.use_ulysses_sp, engine.ulysses_sequence_parallel_size = True, dist.get_world_size()
    engine.module = SimpleNamespace(config=None)

    def averaged(gradient):  # as FSDP would
        return summed(gradient) / dist.get_world_size()

    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    for method, switches in itertools.product(
        [adapter.prepare_model_outputs, adapter.verl_prepare_model_outputs],
        [{"calculate_entropy": True}, {**DISTIL, "distillation_only": True}, EVERYTHING],
    ):
        assert_table_is_exact(method, engine, with_teacher(micro_batch(EACH, **switches)), over_ranks=averaged)
    ulysses.set_ulysses_sequence_parallel_group(None)


def check_fused_head_under_fsdp2(backend, mesh):
    model, ids = tiny_model(), torch.randint(V, (dist.get_world_size(), 8))
    exact = copy.deepcopy(model).double()
    for row in ids:
        (weighted(*exact_scores(exact(row[None]).logits[0] / 0.7, row.roll(-1))) / len(ids)).backward()

    model.__class__ = type("Patched", (type(model),), {})  # verl patches the class
    patch_forward_with_backends(model, True, backend)
    output = fully_shard(model, mesh=mesh)(own(ids), temperature=0.7, return_dict=True, use_cache=False)
    weighted(output.log_probs, output.entropy).backward()
    assert_near([x.grad.full_tensor() for x in model.parameters()], [x.grad for x in exact.parameters()], 1e-4)


def run_rank(rank, degree, folder):
    store = f"file://{folder}/{degree}"
    dist.init_process_group("gloo", store, timedelta(seconds=LIMIT_SECONDS), degree, rank)
    parallel_state.initialize_model_parallel(degree)
    torch.manual_seed(0)
    weight = torch.randn(V, 16)
    mesh = DeviceMesh("cpu", range(degree))
    uneven_shards = distribute_tensor(weight, mesh, [Shard(0)]).requires_grad_()
    warnings.filterwarnings("error", message=".*verl's own code")
    patch = pytest.MonkeyPatch()
    patch.delattr(dist, "all_gather_object")
    patch.setattr(transformer_impl, "get_device_id", lambda: "cpu")
    patch.setattr(torch.cuda, "current_device", lambda: "cpu")  # where Megatron's gather puts its result

    check_modules_that_came_first_call_ours()
    for reduction, tokens in [("none", 12), ("sum", 12), ("mean", 12), ("none", 5000)]:
        check_head(reduction, tokens)
    check_no_group_is_this_rank_alone()
    check_dtensor_weight(uneven_shards, weight)
    for dtype in (torch.float32, torch.bfloat16):
        check_functions(dtype)
    for packed, entropy, temperature in itertools.product([True, False], [True, False], [0.7, EACH]):
        check_engine(micro_batch(temperature, calculate_entropy=entropy), use_remove_padding=packed)
    for entropy in (True, False):
        check_engine(micro_batch(calculate_entropy=entropy), use_fused_kernels=True)
    check_distillation()
    check_a_users_logits_processor()
    if degree > 1:
        check_ulysses()
    for backend in ("torch", "triton"):
        check_fused_head_under_fsdp2(backend, mesh)
    with pytest.MonkeyPatch.context() as counting:
        check_both_scores_take_one_collective(counting)
    if degree > 1:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(context_parallel_size=degree)
        check_distillation()
    sys.stdout.write(f"Rank {rank} of {degree} passed\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for degree in (1, 2):  # forked, as importing verl and Megatron takes longer than the checks
            torch.multiprocessing.start_processes(run_rank, (degree, folder), degree, daemon=True, start_method="fork")
