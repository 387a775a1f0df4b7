"""Run by `test_trl.py` as each of two CPU ranks: both trainers under DDP, FSDP2 or DeepSpeed."""

import contextlib
import functools
import sys
import warnings
from unittest import mock

import torch
import trl
from accelerate import DistributedType, PartialState
from own_logits import whole
from test_trl import PROMPTS, T, assert_same_step, config, float64_step, micro_batch, reward, step, whole_sequences
from tiny_models import tiny_model
from torch.distributed.fsdp import MixedPrecisionPolicy
from trl_runs import Clearing, assert_same_run, every_other_group, run, word_tokenizer
from two_ranks import import_deepspeed, join, leave, shard

from grpo_torch.integrations.trl import GRPOTrainer
from grpo_torch.models import Regrouping


def silent_on_rank_one(row):
    return torch.distributed.get_rank() == 1 or every_other_group(row)


CASES = [
    {"silent": silent_on_rank_one},
    {"silent": silent_on_rank_one, "loss_type": "bnpo", "num_iterations": 2},
    {"silent": silent_on_rank_one, "top_entropy_quantile": 0.5},
    {"silent": silent_on_rank_one, "gradient_accumulation_steps": 1, "per_device_train_batch_size": 8},
    {"silent": lambda _: False, "steps_per_generation": 2, "entropy_coef": 0.1, "use_adaptive_entropy": True},
]


def compare(**keywords):
    print(keywords, flush=True)
    ours = run(GRPOTrainer, **keywords)
    assert_same_run(ours, run(trl.GRPOTrainer, **keywords))
    return ours[2]


def check_groups_that_span_the_ranks(**more):
    """Each rank has one and a half groups, or half of one."""
    moves, own = [], Regrouping.to_workers
    with mock.patch.object(Regrouping, "to_workers", lambda self, rows: moves.append(self) or own(self, rows)):
        for rows, case in (
            (3, {}),
            (3, {"loss_type": "bnpo", "beta": 0.1 * (not more)}),
            (1, {"silent": lambda _: False}),
        ):
            compare(per_device_train_batch_size=rows, gradient_accumulation_steps=2, **case, **more)
    assert len(moves) >= 3


def under_ddp(rank, folder):
    for case in (*CASES, {"beta": 0.1, "ddp_find_unused_parameters": True}):
        assert isinstance(compare(**case).model_wrapped, torch.nn.parallel.DistributedDataParallel)
    check_groups_that_span_the_ranks()


def sharded(cls, folder, head_alone=False, dtype=None, **settings):
    trainer = cls(tiny_model().train(), reward, config(folder, **settings), PROMPTS, processing_class=word_tokenizer())
    trainer.beta, trainer.current_gradient_accumulation_steps = 0.1, 1
    shard(trainer.model, MixedPrecisionPolicy(dtype, dtype, dtype), head_alone)
    return trainer


def check_a_head_that_is_its_own_unit(rank, folder):
    """TRL's own head does not reduce its gradient there, so the right value comes from float64."""
    ours = sharded(GRPOTrainer, folder, head_alone=True, temperature=0.8)
    ours.beta, inputs = 0.0, {**micro_batch(ours), "old_per_token_logps": None}
    batches = [{**inputs, "advantages": inputs["advantages"].roll(each)} for each in range(2)]
    wanted = sum(float64_step(tiny_model(), batch)[1] for batch in batches)
    assert (step(ours, batches[rank])[1] - wanted).norm() < 1e-4 * wanted.norm()


def check_that_nothing_is_clipped_on_policy(folder):
    """FSDP rounds a model's outputs to bfloat16, which must not reach the old log-probabilities."""
    ours = sharded(GRPOTrainer, folder, dtype=torch.bfloat16, importance_sampling_level="sequence", epsilon=3e-4)
    inputs = micro_batch(ours)
    with torch.no_grad():
        old_logps = ours._get_per_token_logps_and_entropies(ours.model, *whole_sequences(inputs), T)[0]
    _, wanted, _ = step(ours, {**inputs, "old_per_token_logps": None})
    ours.model.zero_grad()
    ours._metrics["train"].clear()
    _, gradient, metrics = step(ours, {**inputs, "old_per_token_logps": old_logps})
    assert metrics["clip_ratio/region_mean"] == 0
    assert (gradient - wanted).norm() < 1e-3 * wanted.norm()


def check_a_model_that_was_sharded_on_loading(prepare):
    """Accelerate knows nothing of it, so transformers defers its reductions by a method of its own."""
    reductions = []

    def as_if_sharded_on_loading(trainer):
        @contextlib.contextmanager
        def deferring():
            trainer.model.set_requires_gradient_sync(False)
            yield
            trainer.model.set_requires_gradient_sync(True)

        prepare(trainer)
        trainer.add_callback(Clearing(reductions))
        trainer.model.set_all_reduce_hook(lambda _: reductions.append(1))
        trainer.is_distributed_loading_by_transformers, trainer._defer_fsdp_gradient_reduction = True, deferring
        trainer._sync_replicated_trainable_parameters = lambda _: None

    settings = {"silent": lambda _: False, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}
    ours = run(GRPOTrainer, prepare=as_if_sharded_on_loading, **settings)
    assert len(reductions) == 1
    assert_same_run(ours, run(trl.GRPOTrainer, prepare=prepare, **settings))


def under_fsdp2(rank, folder):
    def prepare(trainer, reshard=True):
        """Accelerate offers FSDP only on accelerators, so this shards the model itself."""
        shard(trainer.model, reshard=reshard)
        trainer.accelerator.prepare_model = lambda model, **_: model
        trainer._get_grad_norm = lambda *_, **__: None

    for case in CASES:
        compare(prepare=prepare, **case)
    for case in CASES[:2]:
        compare(prepare=functools.partial(prepare, reshard=False), **case)
    check_a_model_that_was_sharded_on_loading(prepare)
    check_groups_that_span_the_ranks(prepare=prepare)
    stock, ours = sharded(trl.GRPOTrainer, folder), sharded(GRPOTrainer, folder)
    inputs = micro_batch(stock)
    inputs["completion_mask"][rank] = 0  # so that the ranks differ
    assert_same_step(stock, ours, inputs)
    check_a_head_that_is_its_own_unit(rank, folder)
    check_that_nothing_is_clipped_on_policy(folder)


def under_deepspeed(rank, folder):
    """DeepSpeed keeps its gradients to itself, so the weights after training are compared."""
    deepspeed = import_deepspeed()
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)  # it would want an accelerator
    start = torch.cat([x.detach().flatten() for x in tiny_model().parameters()])
    for stage, case in zip((2, 3, 3, 1), CASES, strict=False):
        sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        engine = {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True, **sizes}
        moves = []
        for base in (GRPOTrainer, trl.GRPOTrainer):
            print(stage, case, base, flush=True)
            model = run(base, lambda: MODELS.pop(), deepspeed=engine, use_cpu=False, **case)[2].model
            with deepspeed.zero.GatheredParameters(list(model.parameters())):
                moves.append(torch.cat([whole(x.detach()).flatten() for x in model.parameters()]) - start)
        assert (moves[0] - moves[1]).norm() < 1e-3 * moves[1].norm() > 1e-6


MODELS = [tiny_model() for _ in range(8)]  # built before ZeRO-3 is on, which would initialise them its own way

if __name__ == "__main__":
    warnings.filterwarnings("error", ".*(TRL's own head|full logits|saves less|returned a view)")
    join(int(sys.argv[1]), sys.argv[2])
    {"ddp": under_ddp, "fsdp2": under_fsdp2, "deepspeed": under_deepspeed}[sys.argv[3]](int(sys.argv[1]), sys.argv[2])
    leave()
