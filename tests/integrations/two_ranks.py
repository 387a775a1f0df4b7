"""What the scripts for a few gloo ranks share."""

import importlib
import os

import torch
import torch.distributed as dist
from own_logits import DEVICE
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def join(rank, folder, size=2):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["DS_ACCELERATOR"] = DEVICE
    if DEVICE == "cuda":
        torch.cuda.init()  # or the mesh would give rank 1 a second GPU
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)


def leave():
    dist.barrier()
    print("all cases passed", flush=True)
    os._exit(0)  # now and then, one of gloo's threads aborts an orderly exit


def shard(model, policy=None, head_alone=False, reshard=True):
    mesh = dist.init_device_mesh(DEVICE, (dist.get_world_size(),))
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
