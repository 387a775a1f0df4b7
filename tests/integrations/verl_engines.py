"""verl's real FSDP engine and ours, without Ray, and batches as verl's two trainers make them."""

import functools
import types

import numpy as np
import torch
import torch.distributed as dist
from own_logits import V, whole
from verl.trainer.distillation import distillation_ppo_loss
from verl.utils import tensordict_utils
from verl.workers import config as configs
from verl.workers.engine import EngineRegistry
from verl.workers.utils.losses import ppo_loss

from contenders.verl_engine import Stock, jagged

GROUP, TOP_K = 4, 5


def engines(path, dtype="fp32", engine=None, strategy="fsdp2", **model):
    """Ours and verl's, with the same weights. Only flash-attn knows packed rows, so verl pads them."""
    built = []
    for kind in (EngineRegistry.get_engine_cls("language_model", strategy), Stock):
        torch.manual_seed(0)
        given = {"override_config": {"attn_implementation": "sdpa"}, "use_remove_padding": False}
        given |= {"use_fused_kernels": False, **model}
        settings = {"use_torch_compile": False, "mixed_precision": {"param_dtype": dtype}, **(engine or {})}
        optimizer = {"optimizer": "SGD", "lr": 0.05, "weight_decay": 0.1, "total_training_steps": 9, "clip_grad": 1e9}
        one = kind(
            configs.HFModelConfig(path=str(path), load_tokenizer=False, **given),
            configs.FSDPEngineConfig(strategy=strategy, **settings),
            configs.FSDPOptimizerConfig(**optimizer),
            None,
        )
        one._build_model_optimizer()
        built.append(one)
    return built


def ppo(policy_loss="vanilla", **actor):
    config = configs.ActorConfig(
        strategy="fsdp2",
        rollout_n=GROUP,
        use_dynamic_bsz=True,
        policy_loss=configs.PolicyLossConfig(loss_mode=policy_loss, dro_beta=0.1),
        **actor,
    )
    return functools.partial(ppo_loss, config=config)


def distilling(**settings):
    loss = configs.DistillationLossConfig(topk=TOP_K, **settings)
    config = types.SimpleNamespace(distillation_loss=loss)
    return functools.partial(distillation_ppo_loss, config=ppo().keywords["config"], distillation_config=config)


def rollouts(seed, sizes=(4, 4, 5, 3), prompts=(20, 70), silent=(1,)):
    """Each row's prompt, response and advantage. The groups have these `sizes`, and their rows are shuffled."""
    rng, rows = np.random.default_rng(seed), []
    for group, size in enumerate(sizes):
        prompt = rng.integers(3, V - 10, rng.integers(*prompts))
        rows += [
            (prompt, rng.integers(3, V - 10, rng.integers(1, 12)), rng.normal() * (group not in silent))
            for _ in range(size)
        ]
    return [rows[number] for number in rng.permutation(len(rows))]


def own_share(rows):
    return rows[(size := len(rows) // dist.get_world_size()) * dist.get_rank() :][:size]


def batch_of(rows, padded=False, per_row=None, **settings):
    """This rank's share. The older trainer keeps its responses `padded`. A tool wrote the third token of each."""
    own, rng = own_share(rows), np.random.default_rng(len(rows[0][0]) + dist.get_rank())
    prompts, responses, advantages = zip(*own, strict=True)
    ids = [np.append(prompt, response) for prompt, response, _ in own]
    masks = [(np.arange(len(response)) != 2).astype(np.int64) for response in responses]

    def drawn(mean, spread):
        return [rng.normal(mean, spread, len(response)).astype(np.float32) for response in responses]

    fields = {"responses": responses, "response_mask": masks, "loss_mask": masks, "ref_log_prob": drawn(-5, 1)}
    fields |= {"old_log_probs": drawn(-5, 1), "rollout_is_weights": [np.exp(x) for x in drawn(0, 0.2)]}
    fields["advantages"] = [
        np.float32(advantage) * mask.astype(np.float32) for advantage, mask in zip(advantages, masks, strict=True)
    ]
    tensors = {
        name: jagged(x).to_padded_tensor(0, (len(own), 14)) if padded else jagged(x) for name, x in fields.items()
    }
    tensors |= {
        "prompts": jagged(prompts),
        "input_ids": jagged(ids),
        "position_ids": jagged(map(np.arange, map(len, ids))),
    }
    if padded:
        tensors["prompts"] = torch.tensor(np.stack([np.pad(prompt, (99 - len(prompt), 0)) for prompt in prompts]))
        tensors["attention_mask"] = (torch.cat([tensors["prompts"], tensors["responses"]], 1) > 0).long()
        settings["max_response_len"] = 14
    if count := settings.pop("teacher", 0):
        tensors["teacher_ids"] = jagged([np.stack([rng.permutation(V)[:count] for _ in row]) for row in ids])
        tensors["teacher_logprobs"] = jagged([rng.normal(-3, 1, (len(row), count)).astype(np.float32) for row in ids])
    tensors |= {name: own_share(values) for name, values in (per_row or {}).items()}
    usual = {"temperature": 0.8, "use_remove_padding": False, "use_dynamic_bsz": True, "max_token_len_per_gpu": 200}
    usual |= {"global_batch_size": len(rows), "calculate_entropy": True}
    return tensordict_utils.get_tensordict(
        tensors, {name: x for name, x in (usual | settings).items() if name not in tensors}
    )


def _numbers(values):
    return np.ravel(getattr(values, "values", values)).astype(float)


def assert_same_metrics(ours, stock, tolerance):
    """Each micro-batch's."""
    own = {name: x for name, x in ours["metrics"].items() if not name.startswith("computed_tokens/")}
    assert own.keys() == stock["metrics"].keys()
    for name, wanted in {**stock["metrics"], "loss": stock["loss"]}.items():
        found = {**own, "loss": ours["loss"]}[name]
        np.testing.assert_allclose(_numbers(found), _numbers(wanted), rtol=tolerance, atol=tolerance / 10, err_msg=name)


def assert_same_scores(pair, data, loss=None, tolerance=2e-4):
    """Of the responses."""
    found = []
    for engine in pair:
        with engine.eval_mode():
            found.append(engine.infer_batch(data.copy(), loss))
    assert_same_metrics(*found, tolerance)
    ours, stock = (result["model_output"] for result in found)
    assert ours.keys() == stock.keys()
    prompts = data["prompts"].unbind() if data["prompts"].is_nested else [row[row > 0] for row in data["prompts"]]
    for name in stock:
        for mine, theirs, prompt in zip(ours[name].unbind(), stock[name].unbind(), prompts, strict=True):
            assert mine.shape == theirs.shape
            np.testing.assert_allclose(
                mine[len(prompt) - 1 : -1].cpu(), theirs[len(prompt) - 1 : -1].float().cpu(), atol=5 * tolerance
            )


def assert_same_update(pair, data, loss, tolerance=3e-4):
    """Returns the shares of tokens that ours computed, as means over the ranks."""
    results, gradients = [], []
    for engine in pair:
        torch.manual_seed(0)
        with engine.train_mode():
            results.append(engine.train_batch(data.copy(), loss))
            trained = (x for x in engine.module.parameters() if x.requires_grad)
            gradients.append([None if x.grad is None else whole(x.grad) for x in trained])
    assert [x is None for x in gradients[0]] == [x is None for x in gradients[1]]
    found, wanted = (torch.cat([x.flatten() for x in own if x is not None]) for own in gradients)
    assert wanted.norm() > 1e-3 and (found - wanted).norm() < tolerance * wanted.norm(), (
        found - wanted
    ).norm() / wanted.norm()
    assert_same_metrics(*results, tolerance)
    assert results[0]["model_output"].keys() == results[1]["model_output"].keys()
    shares = torch.tensor(
        [results[0]["metrics"].get(f"computed_tokens/{x}", [np.nan])[0] for x in ("forward", "backward")]
    )
    dist.all_reduce(shares)
    return (shares / dist.get_world_size()).tolist()
