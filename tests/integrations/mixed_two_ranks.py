"""Run by `test_transformers.py` as each of two ranks: hybrids and pictures, with ranks whose rows differ."""

import copy
import sys

import torch
import torch.distributed as dist
from hybrids import forking_at, hybrid
from own_logits import assert_gradients, expected, gradients_of, make_groups, our_logps, our_loss
from torch.nn.parallel import DistributedDataParallel
from transformers_two_ranks import engine_of, moves_since
from two_ranks import join, leave, shard
from vision_models import IMAGE, Rows, picture, vision_model


def check(wrapper, model, steps):
    """Each step has both ranks' batches, model inputs and float64 results."""
    before, rank = copy.deepcopy(model), dist.get_rank()
    model.gradient_checkpointing_enable()
    wrapped = {"ddp": DistributedDataParallel, "fsdp2": shard, "zero3": lambda x: engine_of(x, 3, 1)}[wrapper](model)
    for both, layout in steps[: 1 if wrapper == "zero3" else None]:
        (batch, inputs, (logps, *_)), gradients = both[rank], (wanted[2] for *_, wanted in both)
        with torch.no_grad():
            found = our_logps(wrapped, batch, model_inputs=inputs, layout=layout)
        torch.testing.assert_close(found.double(), logps, atol=2e-4, rtol=0)
        loss = our_loss(wrapped, batch, model_inputs=inputs, layout=layout).loss
        if wrapper == "zero3":
            wrapped.backward(loss)
            wrapped.step()
        else:
            loss.backward()
        found = moves_since(before, model) if wrapper == "zero3" else gradients_of(model)
        assert_gradients(found, [(a + b) / 2 for a, b in zip(*gradients, strict=True)], 1e-3)


def check_a_hybrid(wrapper, kind):
    model = hybrid(kind)
    both = [(batch, {}, expected(model, batch)) for batch in (forking_at([3, 64, 130]), make_groups())]
    check(wrapper, model, [(both, "tree")])


def check_pictures(wrapper, kind):
    model, one = vision_model(kind), picture(kind, 1)
    text = Rows(kind, [[5, 6]] * 2, [[8, IMAGE, 9], [9, 9]])
    text.inputs = {}
    silent_images = Rows(kind, [[5, one, 7], [5, 6]] * 3, advantages=[0, 1, 0, 2, 0, -1])
    pairs = [(Rows(kind, [[5, one, 7]] * 2), text), (text, silent_images)]
    if kind.startswith("qwen"):
        pairs.append((Rows(kind, [[5, picture(kind, 2, True), 7]] * 2), silent_images))
    steps = [[(rows.batch, rows.inputs, rows.expected(model)) for rows in pair] for pair in pairs]
    check(wrapper, model, [(both, layout) for both in steps for layout in ("tree", "padded")])


if __name__ == "__main__":
    rank, folder, wrapper = sys.argv[1:]
    join(int(rank), folder)
    for kind in ("qwen3_5_text", "lfm2", "bamba"):
        print(kind, flush=True)
        check_a_hybrid(wrapper, kind)
    for kind in ("qwen3_5", "qwen2_5_vl", "internvl"):
        print(kind, flush=True)
        check_pictures(wrapper, kind)
    leave()
