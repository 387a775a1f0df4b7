"""Run by `test_verl_engine.py` as each rank: real updates of verl's engine and ours, side by side."""

import functools
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hybrids import hybrid
from own_logits import DEVICE, whole
from tiny_models import tiny_model
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from verl.trainer.config.algorithm import RolloutCorrectionConfig
from verl.trainer.ppo import core_algos
from verl.utils import tensordict_utils
from verl.workers import config as configs
from verl.workers.engine import FSDPEngineWithLMHead
from verl_engines import (
    TOP_K,
    assert_same_scores,
    assert_same_update,
    batch_of,
    distilling,
    engines,
    own_share,
    ppo,
    rollouts,
)
from vision_models import IMAGE, picture, vision_model

from contenders.verl_engine import jagged, use_the_cpu
from grpo_jax.semantics.tree.scheduler import Cost
from grpo_torch.models import Wrapping, passes

FIXED = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2}
UNKNOWN_LOSS = "does not know this loss"


def saved(model, name):
    if dist.get_rank() == 0:
        model.save_pretrained(FOLDER / name)
    dist.barrier()
    return FOLDER / name


def updates():
    """Two epochs of two mini-batches, so that the weights move between them."""
    pair, seeds = engines(saved(tiny_model(), "llama")), (0, 1, 0, 1)
    for seed, settings in zip(seeds, ({}, FIXED, {"padded": True}, {"padded": True, **FIXED}), strict=True):
        data = batch_of(rollouts(seed), **settings)
        assert_same_scores(pair, data)
        forward, backward = assert_same_update(pair, data, ppo())
        assert backward < 0.95 * forward < 0.75, (forward, backward)
    forward, backward = assert_same_update(pair, data, ppo(use_kl_loss=True, entropy_coeff=0.1))
    assert forward == backward < 0.5
    for sizes, silent in (((15, 1), (0,)), ((16,), ()), ((1,) * 16, range(1, 16))):  # some ranks have nothing to do
        assert_same_update(pair, batch_of(rollouts(2, sizes, silent=silent)), ppo("gpg"))
    temperatures = {"temperature": torch.linspace(0.5, 1.5, 16)}
    data = batch_of(rollouts(3), per_row=temperatures, calculate_sum_pi_squared=True, return_model_output=True)
    assert_same_scores(pair, data, ppo())
    assert_same_update(pair, data, ppo(entropy_coeff=0.1))
    assert_same_update(
        pair,
        batch_of(rollouts(4), teacher=TOP_K, distillation_use_topk=True),
        distilling(loss_mode="forward_kl_topk", use_policy_gradient=False),
    )
    with pytest.warns(UserWarning, match=UNKNOWN_LOSS):
        forward, backward = assert_same_update(pair, batch_of(rollouts(5, (8, 8), (60, 70))), ppo("geo_mean"))
    assert backward < 0.5 * forward < 0.5
    assert assert_same_update(pair, batch_of(rollouts(6, (1,) * 16)), ppo("kl_cov"))[0] <= 1  # within micro-batches
    data = batch_of(rollouts(7))
    data["position_ids"] = jagged([x + (dist.get_rank() == 0) for x in data["position_ids"].unbind()])
    with pytest.warns(UserWarning, match="not on the tree, because its position_ids"):
        assert assert_same_update(pair, data, ppo()) == [1, 1]


def collectives():
    """Each one that the host waits for keeps it from queueing a pass during the one before."""
    pair, counts = engines(saved(tiny_model(), "llama")), []
    for budget in (1000, 1000, 100):
        with mock.patch.object(Wrapping, "greatest", autospec=True, side_effect=Wrapping.greatest) as greatest:
            assert_same_update(pair, batch_of(rollouts(0), max_token_len_per_gpu=budget), ppo())
        counts.append(greatest.call_count)
    assert counts[1] == counts[2] > 0, counts


def worker():
    """Its own loop cuts the mini-batches, adds settings to them, and joins the ranks' metrics."""
    from verl.workers import engine_workers  # which needs a web server's packages, though it starts none

    metrics, weights = [], []
    for engine in engines(saved(tiny_model(), "llama"), engine={"max_token_len_per_gpu": 200}):
        engine.lr_scheduler = mock.Mock(get_last_lr=lambda: [0.05])
        own = object.__new__(engine_workers.TrainingWorker)  # whose constructor needs Ray
        vars(own).update(engine=engine, engine_config=engine.engine_config, model_config=engine.model_config)
        vars(own).update(device_name=DEVICE, loss_fn=ppo(), flops_counter=None, profiler=mock.MagicMock())
        own.profiler.check_enable.return_value = False
        data = batch_of(rollouts(0), per_row={"uid": list("abcd" * 4)}, mini_batch_size=8, epochs=2)
        del data["max_token_len_per_gpu"]
        with mock.patch.object(engine_workers, "get_torch_device", mock.MagicMock()):
            metrics.append(tensordict_utils.get(own.train_mini_batch(data), "metrics"))
        weights.append(torch.cat([whole(x).flatten() for x in engine.module.parameters()]))
    for name in ("loss", "grad_norm", "actor/pg_loss", "actor/ppo_kl", "actor/pg_clipfrac"):
        np.testing.assert_allclose(metrics[0][name], metrics[1][name], rtol=1e-3, atol=1e-5, err_msg=name)
    assert len(metrics[0]["grad_norm"]) == 4 and np.mean(metrics[0]["computed_tokens/forward"]) < 0.9
    moved = weights[1] - torch.cat([x.flatten() for x in tiny_model().parameters()])
    assert (weights[0] - weights[1]).norm() < 1e-3 * moved.norm()


def losses():
    pair, data = engines(saved(tiny_model(), "llama")), batch_of(rollouts(0))
    warnings.filterwarnings("ignore", f".*{UNKNOWN_LOSS}")
    for name in core_algos.POLICY_LOSS_REGISTRY.keys() - {"bypass_mode"}:
        assert_same_update(pair, data, ppo(name))
    for mode in ("token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"):
        assert_same_update(pair := engines(FOLDER / "llama"), data, ppo(loss_agg_mode=mode))
    assert_same_update(pair, data, ppo(loss_agg_mode="seq-mean-token-sum-norm", loss_scale_factor=12))
    assert_same_update(
        pair, batch_of(rollouts(1), True, teacher=1), distilling(loss_mode="k1", use_policy_gradient=True)
    )
    only = {"teacher": TOP_K, "distillation_use_topk": True, "distillation_only": True}
    plain = {"loss_mode": "forward_kl_topk", "use_policy_gradient": False, "use_task_rewards": False}
    assert_same_update(pair, batch_of(rollouts(1), **only), distilling(**plain, log_prob_min_clamp=-4.0))

    def of_the_prompts(model_output, data, dp_group):
        loss = sum(row[:5].mean() ** 2 for row in model_output["log_probs"].unbind()) / 100
        return loss, {"own": loss.item()}

    assert_same_update(pair, data, of_the_prompts)
    own = FSDPEngineWithLMHead.prepare_model_inputs
    hotter = functools.wraps(own)(
        lambda self, micro_batch: own(self, micro_batch.set("temperature", torch.full([len(micro_batch)], 2.0)))
    )
    with (
        mock.patch.object(FSDPEngineWithLMHead, "prepare_model_inputs", hotter),
        pytest.warns(UserWarning, match="has been replaced"),
    ):
        assert_same_update(pair, data, ppo())

    def with_a_pull(log_prob, response_mask, **_):
        return (log_prob * response_mask).mean(), {}

    core_algos.POLICY_LOSS_REGISTRY["vanilla"] = with_a_pull  # under a name that we know
    assert_same_update(pair, data, ppo())


def settings():
    path, data = saved(tiny_model(tie_word_embeddings=True), "tied"), batch_of(rollouts(0))
    pair = engines(path, lora_rank=4, target_modules="all-linear")
    assert_same_update(pair, data, ppo())
    assert_same_update(pair, data, ppo())
    with pair[0].disable_adapter(), pair[1].disable_adapter():
        assert_same_scores(pair, data)
    assert_same_update(engines(path, "bf16"), data, ppo("gpg"), 0.05)
    scaled = saved(tiny_model("granite", logits_scaling=2.0), "scaled")  # whose first pass is repeated
    assert_same_update(engines(scaled, "bf16"), data, ppo("gpg"), 0.05)
    assert_same_update(engines(path, engine={"reshard_after_forward": False}), data, ppo())
    pair = engines(path, "fp16")
    for engine in pair:  # verl's own would start by overflowing, and is for CUDA
        engine.scaler = ShardedGradScaler(DEVICE, init_scale=64.0)
    assert_same_update(pair, data, ppo("gpg"), 0.02)
    warnings.filterwarnings("ignore", f".*{UNKNOWN_LOSS}")
    assert_same_update(pair, batch_of(rollouts(5, (8, 8), (60, 70))), ppo("geo_mean"), 0.02)
    pair = engines(path, use_fused_kernels=True, fused_kernel_options={"impl_backend": "torch"})
    data = batch_of(rollouts(0), use_fused_kernels=True)
    assert_same_scores(pair, data)
    assert assert_same_update(pair, data, ppo())[0] < 0.75


def since_0_10():
    from verl.trainer.ppo.score_centering import score_centering_ppo_loss

    pair = engines(saved(tiny_model(), "llama"))
    tail = distilling(loss_mode="forward_kl_topk_tail", use_policy_gradient=False, log_prob_min_clamp=None)
    assert assert_same_update(pair, batch_of(rollouts(4), teacher=TOP_K, distillation_use_topk=True), tail)[0] < 0.75
    data = batch_of(rollouts(4), teacher=TOP_K, score_centering=True)
    data["rollout_topk_ids"], data["rollout_topk_log_probs"] = data.pop("teacher_ids"), data.pop("teacher_logprobs")
    correction = RolloutCorrectionConfig(bypass_mode=True, loss_type="reinforce", rollout_is=None, score_centering=True)
    policy_loss = configs.PolicyLossConfig(loss_mode="bypass_mode", rollout_correction=correction)
    actor = configs.ActorConfig(strategy="fsdp2", rollout_n=4, use_dynamic_bsz=True, policy_loss=policy_loss)
    with pytest.warns(UserWarning, match="score_centering"):
        assert assert_same_update(pair, data, functools.partial(score_centering_ppo_loss, config=actor)) == [1, 1]
    for engine in pair:  # its kernels are vLLM's, but the method that scores also runs without them
        object.__setattr__(engine.engine_config, "batch_invariant", True)
    with pytest.warns(UserWarning, match="batch_invariant"):
        assert assert_same_update(pair, batch_of(rollouts(0)), ppo()) == [1, 1]


def offloading():
    """The reference is always offloaded. On a CPU, FSDP's offloading runs but moves nothing, and verl's cannot run."""
    path, data = saved(tiny_model(tie_word_embeddings=True), "tied"), batch_of(rollouts(0))
    pair = engines(path, engine={"forward_only": True, "model_dtype": "fp32"})
    for seed in (0, 1):
        assert_same_scores(pair, batch_of(rollouts(seed)))
    by_verl = [] if DEVICE == "cpu" else [{"param_offload": True, "optimizer_offload": True}]
    for offloaded in ({"offload_policy": True}, *by_verl):
        pair = engines(path, engine=offloaded)
        for _ in range(2):
            assert_same_scores(pair, data)
            assert assert_same_update(pair, data, ppo())[0] < 0.75


def with_pictures(model, kind, shown):
    """Each group's prompt is its picture, if it has one, between a few tokens."""
    rows, inputs, positions, rng = [], [], [], np.random.default_rng(0)
    for seed in shown * 2:
        own = None if seed is None else picture(kind, seed)
        rows.append(
            (
                np.array([5, 6, *(own.ids if own else []), 7, 8, 9]),
                rng.integers(3, 80, rng.integers(1, 9)),
                rng.normal(),
            )
        )
        inputs.append({**own.inputs, "images_seqlens": torch.ones(1)} if own else {})
        ids = torch.tensor(np.append(*rows[-1][:2]))[None]
        placed = model.model.get_rope_index(ids, (ids == IMAGE).long(), inputs[-1].get("image_grid_thw"))[0][:, 0]
        positions.append(torch.cat([torch.arange(ids.shape[1])[None], placed]))
    data = batch_of(rows, per_row={"multi_modal_inputs": inputs}, max_token_len_per_gpu=50)
    data["position_ids"] = tensordict_utils.nested_tensor_from_tensor_list(own_share(positions), ragged_idx=2)
    return data


def models():
    assert assert_same_update(engines(saved(hybrid("lfm2"), "lfm2")), batch_of(rollouts(0)), ppo())[0] < 0.75
    for kind in ("qwen3_5", "qwen3_vl", "qwen2_5_vl"):
        pair = engines(saved(model := vision_model(kind), kind))
        with_text = (
            [] if kind == "qwen2_5_vl" else [[1, 7, None, 2], [1, None, None, None], [None] * 4]
        )  # or verl fails
        for shown in ([1, 7, 2, 2], *with_text):
            assert_same_scores(pair, data := with_pictures(model, kind, shown))
            assert assert_same_update(pair, data, ppo())[0] < 1.2
    pair = [engines(FOLDER / kind, use_remove_padding=packs)[0] for packs in (False, True)]  # verl replaces attention
    assert_same_scores(pair, with_pictures(model, kind, [1, None, 2, 2]))
    pair[1] = engines(FOLDER / kind, use_remove_padding=True, use_fused_kernels=True)[0]  # the defaults of verl 0.10
    assert_same_scores(pair, with_pictures(model, kind, [1, None, 2, 2]))
    with pytest.warns(UserWarning, match="not on the tree, because it does not attend"):
        pair = engines(saved(tiny_model("lfm2", layer_types=["conv"]), "conv"))
        assert assert_same_update(pair, batch_of(rollouts(0)), ppo()) == [1, 1]


if __name__ == "__main__":
    rank, size, FOLDER = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    transport = "gloo" if DEVICE == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(transport, init_method=f"file://{FOLDER}/store", rank=rank, world_size=size)
    if DEVICE == "cpu":
        use_the_cpu()
    passes.cost_of = lambda *_: Cost(64, always_splits=True)  # a GPU too then sets so few silent rows apart
    warnings.filterwarnings("error", ".*(grpo_torch|saves less|padded rows|full logits)")
    engines = functools.partial(engines, strategy=sys.argv[4])
    for case in sys.argv[5:]:
        globals()[case]()
    dist.barrier()
    print("all cases passed", flush=True)
    os._exit(0)  # now and then, one of gloo's threads aborts an orderly exit
