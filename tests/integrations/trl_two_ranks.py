"""Run by `test_trl.py` on a folder with a model: both trainers on two CPU ranks."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import trl
from test_trl import (
    PROMPTS,
    T,
    assert_same_step,
    config,
    float64_step,
    micro_batch,
    reward,
    step,
    train,
    whole_sequences,
)
from tiny_models import tiny_model
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoTokenizer

from grpo_torch.integrations.trl import GRPOTrainer


def sharded(cls, folder, head_alone=False, dtype=None, **settings):
    """Accelerate offers FSDP only on accelerators, so this shards the model itself."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    trainer = cls(tiny_model().train(), reward, config(folder, **settings), PROMPTS, processing_class=tokenizer)
    trainer.beta, trainer.current_gradient_accumulation_steps = 0.1, 1
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for module in (*trainer.model.model.layers, *[trainer.model.lm_head] * head_alone, trainer.model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, dtype, dtype))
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


def rank_main(rank, folder):
    signal.alarm(400)  # a rank whose peer has failed would wait for ever
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)

    settings = {"beta": 0.04, "num_iterations": 2, "learning_rate": 1e-2, "ddp_find_unused_parameters": True}
    logs = [train(cls, folder, reward, config(folder, **settings), PROMPTS) for cls in (GRPOTrainer, trl.GRPOTrainer)]
    if rank == 0:
        Path(folder, "logs.json").write_text(json.dumps(logs))

    stock, ours = sharded(trl.GRPOTrainer, folder), sharded(GRPOTrainer, folder)
    assert ours.accelerator.distributed_type == "MULTI_CPU"  # so the runs above were under DDP
    inputs = micro_batch(stock)
    inputs["completion_mask"][rank] = 0  # so that the ranks differ
    assert_same_step(stock, ours, inputs)
    check_a_head_that_is_its_own_unit(rank, folder)
    check_that_nothing_is_clipped_on_policy(folder)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(rank_main, (sys.argv[1],), nprocs=2)
