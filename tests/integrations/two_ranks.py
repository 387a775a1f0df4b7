"""What the scripts for two gloo ranks share."""

import importlib
import os

import torch
import torch.distributed as dist
from own_logits import DEVICE
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def join(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    os.environ["DS_ACCELERATOR"] = DEVICE
    if DEVICE == "cuda":
        torch.cuda.init()  # or the mesh would give rank 1 a second GPU
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)


def leave():
    dist.barrier()
    print("all cases passed", flush=True)
    os._exit(0)  # now and then, one of gloo's threads aborts an orderly exit


def shard(model, policy=None, head_alone=False, reshard=True):
    mesh = dist.init_device_mesh(DEVICE, (2,))
    layers = [
        module
        for module in model.modules()
        if type(module).__name__.endswith(("DecoderLayer", "VisionBlock", "VisionLayer"))
    ]
    for module in (*layers, *[model.get_output_embeddings()] * head_alone, model):
        fully_shard(module, mesh=mesh, mp_policy=policy or MixedPrecisionPolicy(), reshard_after_forward=reshard)
    return model


def import_deepspeed():
    """Without its shared-memory all-reduce, which it would try to compile."""
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    return importlib.import_module("deepspeed")
