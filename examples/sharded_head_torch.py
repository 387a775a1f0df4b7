"""GRPO with a vocabulary-sharded head on a data x tensor parallel grid of PyTorch ranks.

torchrun --standalone --nproc-per-node 4 examples/sharded_head_torch.py --tp 2

Each rank holds some rows of the batch and some rows of the head's weight. The loss starts from hidden
states and gathers neither. The ranks use NCCL when each has a GPU of its own, and otherwise gloo on the CPU.
"""

import copy
import os
from collections.abc import Callable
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

from grpo_torch import GRPOLossResult, linear_grpo_loss, linear_token_logps

VOCAB_SIZE = len(counting.WORDS)


class ShardedModel(nn.Module):
    """A copy of `model` that keeps this rank's rows of the [V, H] head."""

    def __init__(self, model: SmallTransformer, mesh: DeviceMesh) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        rows = model.head.weight.detach().chunk(mesh["tp"].size())[mesh.get_local_rank("tp")]
        self.model.head.weight = nn.Parameter(rows.clone())

    def forward(self, tokens: Tensor, head: Callable[..., Any], **keywords: Any) -> Any:
        # `head` runs inside the forward pass, where DDP's hooks are set and FSDP has gathered the weight.
        return head(self.model.hidden(tokens), self.model.head.weight, **keywords)


class Batch(NamedTuple):
    """This data-parallel rank's rows."""

    tokens: Tensor
    rewards: Tensor
    mask: Tensor
    old_logps: Tensor
    ref_logps: Tensor


def data_parallel(model: nn.Module, mesh: DeviceMesh, fsdp: bool) -> nn.Module:
    if fsdp:
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=mesh["dp"])
    return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("dp"))


def head_keywords(tokens: Tensor, mesh: DeviceMesh) -> dict[str, Any]:
    """Given `tp_group`, the library also sums the hidden states' gradient over the head's shards."""
    return {
        "action_ids": tokens[:, PROMPT_LENGTH:],
        "tp_group": mesh.get_group("tp"),
        "dp_group": mesh.get_group("dp"),
        "vocab_size": VOCAB_SIZE,
        "num_vocab_tiles": counting.VOCAB_TILES,
        "logits_offset": LOGITS_OFFSET,
    }


def gathered_logits(hidden: Tensor, weight: Tensor, mesh: DeviceMesh, last_only: bool) -> Tensor:
    """Logits over the real vocabulary. Only sampling needs them, and for one position at a time."""
    local = (hidden[:, -1:] if last_only else hidden) @ weight.T
    shards = [torch.empty_like(local) for _ in range(mesh["tp"].size())]
    dist.all_gather(shards, local, group=mesh.get_group("tp"))
    return torch.cat(shards, dim=-1)[..., :VOCAB_SIZE]


@torch.no_grad()
def make_batch(
    policy: nn.Module, reference: nn.Module, mesh: DeviceMesh, tokens: Tensor, rewards: Tensor, mask: Tensor
) -> Batch:
    keywords = head_keywords(tokens, mesh)
    old_logps, ref_logps = (model(tokens, linear_token_logps, mask=mask, **keywords) for model in (policy, reference))
    return Batch(tokens, rewards, mask, old_logps, ref_logps)


def loss(policy: nn.Module, batch: Batch, mesh: DeviceMesh) -> GRPOLossResult:
    """The loss of the global batch, the same on every rank. A group may straddle ranks."""
    return policy(
        batch.tokens,
        linear_grpo_loss,
        old_logps=batch.old_logps,
        ref_logps=batch.ref_logps,
        rewards=batch.rewards,
        completion_mask=batch.mask,
        samples_per_prompt=SAMPLES_PER_PROMPT,
        beta=BETA,
        **head_keywords(batch.tokens, mesh),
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
    reference = ShardedModel(model, mesh).requires_grad_(False)
    policy = data_parallel(ShardedModel(model, mesh), mesh, fsdp)
    optimizer = torch.optim.Adam(policy.parameters(), lr=settings.learning_rate)
    # Ranks that share rows must sample the same tokens, and the others must not.
    torch.manual_seed(settings.seed + 1 + dp_rank)
    task, rng = Task(), np.random.default_rng(settings.seed)
    where = f"{mesh.device_type}, dp {dp_size} x tp {mesh['tp'].size()}"
    progress = Progress(settings.steps, where, quiet=dist.get_rank() != 0)

    for _ in range(settings.steps):
        prompts, answers = (np.array_split(x, dp_size)[dp_rank] for x in task.draw(rng, settings.prompts))
        tokens = sample(partial(policy, head=gathered_logits, mesh=mesh), on_device(prompts))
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
