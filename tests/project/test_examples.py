"""The examples learn, and sharding the head leaves the parameter gradients as they are on one device.

Run as a script, this file starts the gloo ranks of the PyTorch sharding tests.
"""

import importlib
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import HELPERS, LIMIT_SECONDS

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
DP, TP = 2, 2


def load(name):
    """An example module. Its siblings are importable, as they are when it runs as a script."""
    framework = name.rpartition("_")[2]
    if framework == "jax":
        # Starts JAX, so that an example cannot choose the number of devices for the tests that follow.
        pytest.importorskip("jax").devices()
    elif framework == "torch":
        pytest.importorskip("torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


counting = load("counting")


def shrink(patch, framework, layers=1):
    """Compiling the model takes longer than training it, and a smaller one learns enough."""
    model = load(f"model_{framework}")
    patch.setattr(model, "WIDTH", 32)
    patch.setattr(model, "LAYERS", layers)
    return model


def rollouts():
    """Tokens, rewards and mask for three groups, so that one straddles two data-parallel shards."""
    task, rng = counting.Task(), np.random.default_rng(0)
    prompts, answers = task.draw(rng, 3)
    guesses = rng.integers(len(counting.WORDS), size=answers.shape)
    completions = np.where((answers >= 0) & (rng.random(answers.shape) < 0.7), answers, guesses)
    tokens = np.concatenate([prompts, completions], axis=1)
    return tokens, *task.score(tokens, answers)


def plain_loss(package, policy_logits, old_logits, ref_logits, tokens, rewards, mask):
    """What the sharded examples compute, from whole logits and the one-device functions."""
    actions = tokens[:, counting.PROMPT_LENGTH :]
    where = {"logits_offset": counting.LOGITS_OFFSET, "vocab_size": len(counting.WORDS)}
    old_logps = package.token_logps(old_logits, actions, mask, **where)
    options = {"samples_per_prompt": counting.SAMPLES_PER_PROMPT, "beta": counting.BETA, **where}
    return package.grpo_loss(policy_logits, ref_logits, actions, old_logps, rewards, mask, **options).loss


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        size = np.linalg.norm(gradient)
        assert size > 1e-4, f"{name} has no gradient to compare"
        assert np.linalg.norm(actual[name] - gradient) <= 2e-5 * size, name


def test_each_answer_finishes_the_count_in_its_prompt():
    task = counting.Task()
    prompts, answers = task.draw(np.random.default_rng(0), 200)
    assert set((answers >= 0).sum(axis=1)) == {2, 3, 4, 5}
    for prompt, answer in zip(prompts.tolist(), answers, strict=True):
        count = task.decode([prompt[-1], *answer[answer >= 0]])
        assert task.decode(prompt[:-1]).endswith(count)


@pytest.mark.parametrize(
    ("completion", "reward", "length"),
    [
        ([" 5", " 6", " 7", ".", " 0"], 1.0, 4),
        ([" 5", " 6", " 7", " 8", " 9"], 0.75, 5),
        ([" 5", " 0", " 7", ".", "."], 0.25, 4),
        ([".", " 6", " 7", ".", "."], 0.0, 1),
    ],
)
def test_reward_stops_at_the_first_mistake_and_mask_at_the_first_full_stop(completion, reward, length):
    task = counting.Task()
    tokens = [0] * counting.PROMPT_LENGTH + [task.ids[word] for word in completion]
    rewards, mask = task.score(np.array([tokens]), np.array([[5, 6, 7, task.ids["."], -1]]))
    assert rewards.tolist() == [reward]
    assert mask.tolist() == [[position < length for position in range(5)]]


# Without a layer, a model can still learn which number comes next. JAX would compile a layer for each command.
@pytest.mark.parametrize(
    ("command", "layers"),
    [
        ("train_torch", 1),
        ("train_torch --top-p 0.9", 1),
        ("train_jax", 0),
        ("train_jax --top-p 0.9 --prompts 8", 0),
        ("sharded_head_jax --prompts 8", 0),
    ],
)
def test_reward_rises(command, layers, capsys, monkeypatch):
    name, *options = command.split()
    shrink(monkeypatch, name.rpartition("_")[2], layers)
    rewards = load(name).main([*options, "--steps", "16", "--learning-rate", "2e-2" if layers else "3e-2"])
    assert len(rewards) == 16
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.08
    backends = ("native", "triton") if name.endswith("torch") else ("xla", "pallas")
    output = capsys.readouterr().out
    assert any(f"loss backend: {backend}\n" in output for backend in backends)


def assert_sampled_from_the_nucleus(allowed, logits, tokens, top_p, top_k=None):
    """`allowed` marks each token's support, and `logits` are the model's on the finished sequences."""
    weights = np.exp(np.asarray(logits, np.float64)[:, counting.LOGITS_OFFSET : -1])
    probabilities = weights / weights.sum(-1, keepdims=True)
    likelier = probabilities[..., None, :] > probabilities[..., None]
    nucleus = (likelier * probabilities[..., None, :]).sum(-1) < top_p
    np.testing.assert_array_equal(allowed, nucleus & (likelier.sum(-1) < (top_k or np.inf)))
    assert np.take_along_axis(allowed, np.asarray(tokens)[:, counting.PROMPT_LENGTH :, None], -1).all()


def test_the_tree_gives_the_logits_of_the_rows(monkeypatch):
    module, example = shrink(monkeypatch, "torch"), load("train_torch")
    model, tokens = (
        module.SmallTransformer(len(counting.WORDS)).requires_grad_(False),
        module.torch.tensor(rollouts()[0]),
    )
    tree = example.token_tree(tokens)
    assert len(tree.ids) < 0.6 * np.prod(tokens.shape)
    np.testing.assert_allclose(model(tokens, tree), model(tokens), atol=2e-3)


def test_jax_scores_on_the_tree_what_it_samples_from(monkeypatch):
    module, (tokens, _, mask) = shrink(monkeypatch, "jax"), rollouts()
    import grpo_jax

    model, actions = module.small_transformer(len(counting.WORDS), 0), tokens[:, counting.PROMPT_LENGTH :]
    wanted = grpo_jax.token_logps(model(tokens), actions, mask, logits_offset=counting.LOGITS_OFFSET)
    found = grpo_jax.model_token_logps(module.Transformer.forward, model, tokens, completion_mask=mask)
    np.testing.assert_allclose(found, wanted, atol=2e-3)


def test_the_tree_of_padded_rows_gives_the_logits_of_each_alone(monkeypatch):
    module, tokens = shrink(monkeypatch, "torch"), rollouts()[0][:6]
    present = np.random.default_rng(0).random(tokens.shape) < 0.7
    model, convert = module.SmallTransformer(len(counting.WORDS)).requires_grad_(False), module.torch.tensor
    token_tree = importlib.import_module("grpo_torch").token_tree
    logits = np.asarray(model(convert(tokens), token_tree(convert(tokens), convert(present), size=tokens.size)))
    for row, found, kept in zip(tokens, logits, present, strict=True):
        np.testing.assert_allclose(found[kept], model(convert(row[kept][None]))[0], atol=2e-3)


def test_torch_trains_on_what_the_sampler_could_draw(monkeypatch):
    model, example = shrink(monkeypatch, "torch"), load("train_torch")
    import torch

    import grpo_torch

    torch.manual_seed(0)
    policy, reference = (model.SmallTransformer(len(counting.WORDS)) for _ in range(2))
    prompted, rewards, mask = map(torch.as_tensor, rollouts())
    tokens, allowed = model.sample_top_p(policy, prompted[:, : counting.PROMPT_LENGTH], 0.5)
    assert_sampled_from_the_nucleus(allowed.numpy(), policy(tokens).detach().numpy(), tokens.numpy(), 0.5)

    outside = ~torch.nn.functional.pad(allowed, (0, 0, counting.LOGITS_OFFSET, 1), value=True)
    logits, ref_logits = (each(tokens).detach().masked_fill(outside, -1e4) for each in (policy, reference))
    expected = plain_loss(grpo_torch, logits, logits, ref_logits, tokens, rewards, mask)
    actual = example.support_loss(policy, reference, tokens, rewards, mask, allowed)().loss
    assert actual.item() == pytest.approx(expected.item(), abs=1e-5)


def test_jax_samples_from_no_more_ids_than_it_records(monkeypatch):
    """With a layer, which must be causal for the finished sequences to give the sampler's logits."""
    model = shrink(monkeypatch, "jax")
    import jax

    monkeypatch.setattr(model, "TOP_K", 7)
    policy, prompts = model.small_transformer(len(counting.WORDS), 0), rollouts()[0][:, : counting.PROMPT_LENGTH]
    tokens, ids = jax.device_get(jax.jit(model.sample_top_p)(policy, prompts, jax.random.key(0), 0.5))
    assert set(ids[..., -1].ravel() < 0) == {False, True}, "each of the two limits should bind somewhere"
    allowed = (ids[..., None] == np.arange(len(counting.WORDS))).any(-2)
    assert_sampled_from_the_nucleus(allowed, jax.jit(model.Transformer.__call__)(policy, tokens), tokens, 0.5, 7)


@pytest.mark.parametrize("value", ["0", "-0.5", "1.5", "nan", "most"])
def test_a_bad_top_p_is_refused(value, capsys):
    with pytest.raises(SystemExit):
        counting.make_parser(None, pretrained=True).parse_args(["--top-p", value])
    assert "--top-p: must be a number above 0 and at most 1" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train_torch", "train_jax"])
def test_a_missing_package_is_named_with_its_remedy(name, monkeypatch):
    example = load(name)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SystemExit, match=r"needs .*tokenizers.*pip install '\.\[examples\]'"):
        example.main(["--model", "distilbert/distilgpt2"])


def test_jax_sharded_gradients_equal_one_device(monkeypatch):
    example = load("sharded_head_jax")
    shrink(monkeypatch, "jax", layers=0)  # The embeddings and the last norm still make a trunk.
    import jax

    import grpo_jax

    reference, policy = (example.small_transformer(counting.PADDED_VOCAB_SIZE, seed) for seed in (0, 1))
    # Old log-probabilities from a nearby policy, so that some ratios are clipped and some are not.
    old = jax.tree.map(lambda p, r: 0.9 * np.asarray(p) + 0.1 * np.asarray(r), policy, reference)
    tokens, rewards, mask = rollouts()

    def one_device(policy, old, reference, tokens):
        return plain_loss(grpo_jax, policy(tokens), old(tokens), reference(tokens), tokens, rewards, mask)

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.grad(one_device))(policy, old, reference, tokens)
        mesh = example.make_mesh(DP, TP)
        policy, old, reference = (example.shard_head(model, mesh) for model in (policy, old, reference))
        rows = jax.device_put((tokens, rewards, mask), jax.NamedSharding(mesh, jax.P("dp")))
        batch = example.make_batch(old, reference, *rows)
        grads, result = jax.jit(jax.grad(example.loss, has_aux=True))(policy, batch)

    assert 0 < result.clip_fraction_low + result.clip_fraction_high < 1
    assert_same_gradients(jax.device_get(grads.weights), jax.device_get(expected.weights))
    head = grads.weights["lm_head.weight"]
    assert head.sharding.shard_shape(head.shape)[0] == counting.PADDED_VOCAB_SIZE // TP


def torch_gradients(mesh):
    """This rank's parameter gradients: on one device, and by (wrapper, whether the average is undone)."""
    import torch

    import grpo_torch

    example = load("sharded_head_torch")
    torch.manual_seed(0)
    policy, old, reference = (example.SmallTransformer(counting.PADDED_VOCAB_SIZE) for _ in range(3))
    old.load_state_dict({k: p.lerp(reference.state_dict()[k], 0.1) for k, p in policy.state_dict().items()})
    tokens, rewards, mask = (torch.as_tensor(x) for x in rollouts())
    rows = [x.chunk(DP)[mesh.get_local_rank("dp")] for x in (tokens, rewards, mask)]
    batch = example.make_batch(example.ShardedModel(old, mesh), example.ShardedModel(reference, mesh), mesh, *rows)

    found = {}
    for wrapper in ("ddp", "fsdp"):
        for corrected in (True, False):
            sharded = example.ShardedModel(policy, mesh)
            wrapped = example.data_parallel(sharded, mesh, fsdp=wrapper == "fsdp")
            result = example.loss(wrapped, batch, mesh)
            if corrected:
                example.backward(result, mesh)
            else:
                result.loss.backward()
            found[wrapper, corrected] = {
                name: (p.grad.full_tensor() if wrapper == "fsdp" else p.grad).numpy()
                for name, p in sharded.model.named_parameters()
            }

    plain_loss(grpo_torch, policy(tokens), old(tokens), reference(tokens), tokens, rewards, mask).backward()
    expected = {name: p.grad.numpy() for name, p in policy.named_parameters()}
    expected["head.weight"] = np.split(expected["head.weight"], TP)[mesh.get_local_rank("tp")]
    return found | {"one device": expected}


def run_rank(rank, folder):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=DP * TP)
    mesh = init_device_mesh("cpu", (DP, TP), mesh_dim_names=("dp", "tp"))
    report = torch_gradients(mesh)
    shrink(pytest.MonkeyPatch(), "torch", layers=0)
    settings = counting.Settings(steps=12, prompts=16, learning_rate=4e-2)
    report["rewards"] = load("sharded_head_torch").train(mesh, settings)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each of DP x TP real processes reports."""
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("ranks")
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(HELPERS)]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with subprocess.Popen([sys.executable, __file__, folder], env=env, start_new_session=True) as launcher:
        try:
            assert launcher.wait(LIMIT_SECONDS) == 0
        finally:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGKILL)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(DP * TP)]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_torch_sharded_gradients_equal_one_device(ranks, wrapper):
    for report in ranks:
        assert_same_gradients(report[wrapper, True], report["one device"])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_uncorrected_gradients_are_too_small_by_the_dp_degree(ranks, wrapper):
    for report in ranks:
        assert_same_gradients(report[wrapper, False], {k: g / DP for k, g in report["one device"].items()})


def test_torch_sharded_reward_rises(ranks):
    rewards = ranks[0]["rewards"]
    assert all(report["rewards"] == rewards for report in ranks)
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.1


if __name__ == "__main__":
    # Importing takes longer than the work, so import once and fork.
    import torch.distributed.fsdp

    load("sharded_head_torch")
    shrink(pytest.MonkeyPatch(), "torch")
    torch.optim.Adam([torch.zeros(1)])  # The first optimizer imports the compiler.
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), DP * TP, start_method="fork")
