"""Run by `test_trl.py` on a folder with a model: both trainers on two CPU ranks."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import trl
from test_trl import PROMPTS, assert_same_step, config, micro_batch, reward, tiny_model, train
from torch.distributed.fsdp import fully_shard
from transformers import AutoTokenizer

from grpo_torch.integrations.trl import GRPOTrainer


def sharded(cls, folder):
    """Accelerate offers FSDP only on accelerators, so this shards the model itself."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    trainer = cls(tiny_model().train(), reward, config(folder), PROMPTS, processing_class=tokenizer)
    trainer.beta, trainer.current_gradient_accumulation_steps = 0.1, 1
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for module in (*trainer.model.model.layers, trainer.model):
        fully_shard(module, mesh=mesh)
    return trainer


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
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(rank_main, (sys.argv[1],), nprocs=2)
