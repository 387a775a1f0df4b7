"""GRPO with a vocabulary-sharded head on a data x tensor parallel grid of PyTorch ranks.

torchrun --standalone --nproc-per-node 4 examples/sharded_head_torch.py --tp 2

Each rank holds some rows of the batch and some columns of the logits, and the loss gathers neither. The
ranks use NCCL when each has a GPU of its own, and otherwise gloo on the CPU.
"""

import copy
import os
from functools import partial
from typing import Any, NamedTuple

import counting
import numpy as np
import torch
import torch.distributed as dist
from counting import BETA, LOGITS_OFFSET, PROMPT_LENGTH, SAMPLES_PER_PROMPT, Progress, Settings, Task
from model_torch import SmallTransformer, sample
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from grpo_torch import GRPOLossResult, distributed_grpo_loss, distributed_token_logps

VOCAB_SIZE = len(counting.WORDS)


class SumGradient(torch.autograd.Function):
    """The identity, with its gradient summed over a group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None


class ShardedHead(nn.Module):
    """This rank's rows of a [V, H] head."""

    def __init__(self, weight: Tensor, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().chunk(group.size())[group.rank()].clone())
        self.group = group

    def forward(self, hidden: Tensor) -> Tensor:
        # Every shard reads the same hidden states, so each supplies only part of their gradient.
        return nn.functional.linear(SumGradient.apply(hidden, self.group), self.weight)


class Batch(NamedTuple):
    """This data-parallel rank's rows. `ref_logits` has only this tensor-parallel rank's columns."""

    tokens: Tensor
    rewards: Tensor
    mask: Tensor
    old_logps: Tensor
    ref_logits: Tensor


def shard_head(model: SmallTransformer, mesh: DeviceMesh) -> nn.Module:
    """A copy of `model` that keeps this rank's part of the head."""
    sharded: nn.Module = copy.deepcopy(model)
    sharded.head = ShardedHead(model.head.weight, mesh.get_group("tp"))
    return sharded


def data_parallel(model: nn.Module, mesh: DeviceMesh, fsdp: bool) -> nn.Module:
    if fsdp:
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=mesh["dp"])
    return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("dp"))


def layout(mesh: DeviceMesh) -> dict[str, Any]:
    """The keywords that tell the library where this rank's logits lie in the whole."""
    return {
        "tp_group": mesh.get_group("tp"),
        "dp_group": mesh.get_group("dp"),
        "vocab_size": VOCAB_SIZE,
        "num_vocab_tiles": counting.VOCAB_TILES,
        "logits_offset": LOGITS_OFFSET,
    }


def gathered_logits(policy: nn.Module, mesh: DeviceMesh, tokens: Tensor, last_only: bool) -> Tensor:
    """Logits over the real vocabulary. Only sampling needs them, and for one position at a time."""
    local = policy(tokens, last_only=last_only).contiguous()
    shards = [torch.empty_like(local) for _ in range(mesh["tp"].size())]
    dist.all_gather(shards, local, group=mesh.get_group("tp"))
    return torch.cat(shards, dim=-1)[..., :VOCAB_SIZE]


@torch.no_grad()
def make_batch(
    policy: nn.Module, reference: nn.Module, mesh: DeviceMesh, tokens: Tensor, rewards: Tensor, mask: Tensor
) -> Batch:
    old_logps = distributed_token_logps(policy(tokens), tokens[:, PROMPT_LENGTH:], mask, **layout(mesh))
    return Batch(tokens, rewards, mask, old_logps, reference(tokens))


def loss(policy: nn.Module, batch: Batch, mesh: DeviceMesh) -> GRPOLossResult:
    """The loss of the global batch, the same on every rank. A group may straddle ranks."""
    return distributed_grpo_loss(
        policy(batch.tokens),
        batch.ref_logits,
        batch.tokens[:, PROMPT_LENGTH:],
        batch.old_logps,
        batch.rewards,
        batch.mask,
        samples_per_prompt=SAMPLES_PER_PROMPT,
        beta=BETA,
        **layout(mesh),
    )


def backward(result: GRPOLossResult, mesh: DeviceMesh) -> None:
    # The loss is already divided by the global token count, so the ranks' gradients must be summed. DDP and
    # FSDP average them: without this factor every gradient is too small by the data-parallel degree.
    (result.loss * mesh["dp"].size()).backward()


def train(mesh: DeviceMesh, settings: Settings, fsdp: bool = False) -> list[float]:
    """Train this rank's share of a policy, and return each step's mean reward over all ranks."""
    on_device = partial(torch.as_tensor, device=mesh.device_type)
    dp_size, dp_rank = mesh["dp"].size(), mesh.get_local_rank("dp")
    torch.manual_seed(settings.seed)
    model = SmallTransformer(counting.PADDED_VOCAB_SIZE).to(mesh.device_type)
    reference = shard_head(model, mesh).requires_grad_(False)
    policy = data_parallel(shard_head(model, mesh), mesh, fsdp)
    optimizer = torch.optim.Adam(policy.parameters(), lr=settings.learning_rate)
    # Ranks that share rows must sample the same tokens, and the others must not.
    torch.manual_seed(settings.seed + 1 + dp_rank)
    task, rng = Task(), np.random.default_rng(settings.seed)
    where = f"{mesh.device_type}, dp {dp_size} x tp {mesh['tp'].size()}"
    progress = Progress(settings.steps, where, quiet=dist.get_rank() != 0)

    for _ in range(settings.steps):
        prompts, answers = (np.array_split(x, dp_size)[dp_rank] for x in task.draw(rng, settings.prompts))
        tokens = sample(partial(gathered_logits, policy, mesh), on_device(prompts))
        host_tokens = tokens.cpu().numpy()
        rewards, mask = task.score(host_tokens, answers)
        batch = make_batch(policy, reference, mesh, tokens, on_device(rewards), on_device(mask))
        for _ in range(counting.UPDATES_PER_BATCH):
            result = loss(policy, batch, mesh)
            optimizer.zero_grad()
            backward(result, mesh)
            # No clip_grad_norm_: it sees one shard of the head, so the ranks' trunks would drift apart.
            optimizer.step()

        total = batch.rewards.sum()
        dist.all_reduce(total, group=mesh.get_group("dp"))
        reward = total.item() / (settings.prompts * SAMPLES_PER_PROMPT)
        progress.record(reward, result.kl.item(), result.provenance, task.show(host_tokens[0], mask[0]))
    return progress.rewards


def main() -> None:
    parser = counting.make_parser(__doc__)
    parser.add_argument("--tp", type=counting.positive, help="head shards (default: 2 if it fits)")
    parser.add_argument("--fsdp", action="store_true", help="use FSDP instead of DDP")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error(f"start this with torchrun: torchrun --standalone --nproc-per-node 4 {parser.prog}")
    world_size = int(os.environ["WORLD_SIZE"])
    tp = args.tp or (1 if world_size % 2 else 2)
    if world_size % tp or counting.VOCAB_TILES % tp:
        parser.error(f"--tp {tp} must divide the {world_size} ranks and the {counting.VOCAB_TILES} tiles")

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    try:
        mesh = init_device_mesh("cuda" if on_gpus else "cpu", (world_size // tp, tp), mesh_dim_names=("dp", "tp"))
        train(mesh, counting.read_settings(args), args.fsdp)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
