"""`tree_attention` under each framework's transformations, across the twins, and with bad input."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from trees import TOLERANCES, errors, exact, group, problem
from twins import BFLOAT16, DEVICE, numpy, require, tensor

import grpo_jax
import grpo_torch
from grpo_jax.semantics.tree.interface import Attention
from grpo_jax.tree.on_rows import attend_on_rows


def small(seed, **options):
    rng = np.random.default_rng(seed)
    rows = group(rng, rng.integers(5, 40), rng.integers(1, 30, 3))
    return problem(rng, rows, **{"size": 130, "width": 70, **options})


def assert_close(found, given):
    worst = errors([*map(numpy, found)], exact(given))
    assert max(worst.values()) < 3 * TOLERANCES[given.upstream.dtype.type], worst


def jax_tree(given):
    return grpo_jax.token_tree(given.ids, given.ids > 0, size=given.size)


def torch_tree(given):
    return grpo_torch.token_tree(tensor(given.ids), tensor(given.ids > 0), size=given.size)


def torch_step(attend, given, tree):
    output = attend(tree, *(leaves := [tensor(x).requires_grad_() for x in given.operands]))
    return output, *torch.autograd.grad(output, leaves, tensor(given.upstream))


def jax_step(attend, tree, operands, upstream):
    output, pull_back = jax.vjp(functools.partial(attend, tree), *operands)
    return output, *pull_back(upstream)


def attender(package, backend, **options):
    def attend(tree, query, key, value, sinks=None):
        return package.tree_attention(query, key, value, tree, sinks=sinks, backend=backend, **options)

    return attend


def test_the_twins_kernels_agree_through_dlpack():
    require("triton"), require("pallas")
    given, options = small(0, heads=(4, 2), sinks=True), {"window": 20, "softcap": 5.0}
    tree = torch_tree(given)
    in_torch = torch_step(attender(grpo_torch, "triton", **options), given, tree)
    fields = [jax.dlpack.from_dlpack(x.int()) for x in tree]
    *operands, upstream = (jax.dlpack.from_dlpack(tensor(x)) for x in (*given.operands, given.upstream))
    in_jax = jax_step(attender(grpo_jax, "pallas", **options), grpo_jax.TokenTree(*fields), operands, upstream)
    worst = errors([numpy(torch.from_dlpack(x)) for x in in_jax], [*map(numpy, in_torch)])
    assert max(worst.values()) < TOLERANCES[BFLOAT16], worst


def test_jax_compiles_once_and_takes_scan_and_checkpoint(jax_twin):
    traces, attend = [], jax.checkpoint(attender(grpo_jax, jax_twin.backend))

    def one_layer(tree, *operands):
        traces.append(tree)
        return jax.lax.scan(lambda _, x: (None, attend(tree, *x)), None, [x[None] for x in operands])[1][0]

    if jax_twin.backend == "pallas" and DEVICE.type == "cpu":  # a checkpoint refuses the interpreter's callbacks
        attend = attender(grpo_jax, "pallas")
        attend(jax_tree(small(0)), *small(0).operands).block_until_ready()  # whose first use empties jit's caches
    step = jax.jit(functools.partial(jax_step, one_layer))
    for given in map(small, range(3)):
        assert_close(step(jax_tree(given), given.operands, given.upstream), given)
    assert len(traces) == 1


@pytest.mark.parametrize("how", ["vmap", "shard_map"])
def test_a_tree_for_each_shard(how):
    problems = [small(seed, sinks=True, dtype=np.float32) for seed in range(2)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *[(jax_tree(x), x.operands, x.upstream) for x in problems])
    step = jax.vmap(functools.partial(jax_step, attender(grpo_jax, "xla")))
    if how == "shard_map":
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
        step = jax.shard_map(step, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    found = jax.jit(step)(*stacked)
    for shard, given in enumerate(problems):
        assert_close([np.asarray(x)[shard] for x in found], given)


@pytest.mark.parametrize("spec", [jax.P(None, "x"), jax.P("x"), jax.P(None, ("x", "y")), jax.P()], ids=str)
def test_operands_that_an_explicit_mesh_splits(spec):
    """Heads stay split if the key heads can be. Four devices cannot split two."""
    given, mesh = (
        small(0, heads=(4, 2), sinks=True, dtype=np.float32),
        jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu")[:4]),
    )
    specs = spec, *[jax.P() if "y" in str(spec) else spec] * 2, jax.P()
    with jax.set_mesh(mesh):
        operands, upstream = jax.device_put((given.operands, given.upstream), (specs, spec))
        found = jax.jit(functools.partial(jax_step, attender(grpo_jax, "xla")))(jax_tree(given), operands, upstream)
    assert found[0].sharding.is_equivalent_to(upstream.sharding, 3)
    assert_close(found, given)


def test_jax_with_64_bits_and_strict_promotion(jax_twin, request):
    given = small(0, sinks=True)
    jax.config.update("jax_enable_x64", True)  # for the interpreter's threads too
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        arrays = jax.tree.map(jnp.asarray, (given.operands, given.upstream))
        found = jax_step(attender(grpo_jax, jax_twin.backend), jax_tree(given), *arrays)
    assert_close(found, given)


@pytest.mark.parametrize("window", [None, 7])
def test_the_route_through_cudnn(window):
    """On a CPU, XLA's attention stands in for it."""
    given, implementation = small(1, heads=(4, 2), window=window), "cudnn" if DEVICE.type == "cuda" else "xla"

    def attend(tree, *operands):
        return attend_on_rows(operands, tree._schedule, Attention(64**-0.5, window, None), implementation)

    step, tree = jax.jit(functools.partial(jax_step, attend)), jax_tree(given)
    assert_close(clean := step(tree, given.operands, given.upstream), given)
    last = int(tree.index.max(1).min())  # of the row that the prompt's output comes from
    given.operands[2][last] = np.nan
    found = np.asarray(step(tree, given.operands, given.upstream)[0], np.float32)
    assert np.isnan(found[last]).all()
    np.testing.assert_array_equal(np.delete(found, last, 0), np.delete(np.asarray(clean[0], np.float32), last, 0))


@pytest.mark.parametrize("size", [130, None])
def test_torch_compiles_once_and_takes_a_checkpoint(torch_twin, size):
    torch.compiler.reset()
    graphs, backend = [], torch._dynamo.lookup_backend("aot_eager")
    attend = attender(grpo_torch, torch_twin.backend, window=25)
    compiled = torch.compile(
        lambda *given: checkpoint(attend, *given, use_reentrant=False),
        backend=lambda graph, x: graphs.append(graph) or backend(graph, x),
        fullgraph=True,
        dynamic=size is None,
    )
    for seed in range(4):
        rng = np.random.default_rng(seed)
        rows = group(rng, 300 * (size is None) + 10 + 5 * seed, rng.integers(1, 30, 3))
        given = problem(rng, rows, sinks=True, size=size, width=size and 70, window=25)
        assert_close(torch_step(compiled, given, torch_tree(given)), given)
    assert len(graphs) == 1


def test_torch_takes_views_autocast_and_a_tree_that_a_wrapper_rebuilt(torch_twin):
    given = small(2, heads=(2, 2))
    with torch.inference_mode():
        tree = grpo_torch.TokenTree(*torch_tree(given))

    def attend(tree, query, key, value):
        query, key = torch.stack([query, key], 1).float().unbind(1)
        unaligned = torch.cat([value.new_zeros(1), value.flatten()])[1:].view_as(value)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return grpo_torch.tree_attention(query, key, unaligned, tree, backend=torch_twin.backend)

    assert_close(torch_step(attend, given, tree), given)


def test_a_traced_tree_must_be_passed_whole():
    given = small(0)
    with pytest.raises(ValueError, match="Pass it to compiled code whole"):
        jax.jit(lambda *fields: grpo_jax.tree_attention(*given.operands, grpo_jax.TokenTree(*fields)))(*jax_tree(given))


@pytest.fixture(params=["jax", "torch"])
def framework(request):
    package, convert = (grpo_jax, jnp.asarray) if request.param == "jax" else (grpo_torch, tensor)
    return SimpleNamespace(package=package, convert=lambda x: convert(x) if isinstance(x, np.ndarray) else x)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": zeros(1, 3, 4, 8)}, ValueError, r"query must have shape \[3, heads, D\]"),
        ({"key": zeros(4, 2, 8)}, ValueError, r"key must have shape \[3, heads, D\]"),
        ({"key": zeros(3, 3, 8)}, ValueError, "multiple of the 3 of key"),
        ({"key": zeros(3, 2, 4)}, ValueError, r"key must have shape \[3, 2, 8\]"),
        ({"value": zeros(3, 1, 8)}, ValueError, r"value must have shape \[3, 2, 8\]"),
        ({"value": zeros(3, 2, 8, dtype=np.float16)}, TypeError, "value is float16, but query is float32"),
        ({"query": zeros(3, 4, 8, dtype=np.int32)}, TypeError, "query must have a floating-point dtype"),
        ({"sinks": zeros(2)}, ValueError, r"sinks must have shape \[4\]"),
        ({"tree": (1, 2, 3, 4)}, TypeError, "tree must be what token_tree returns"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": (3, 0)}, TypeError, "window must be a Python int"),
        ({"softcap": 0.0}, ValueError, "softcap must be a finite number above 0"),
        ({"scale": -1.0}, ValueError, "scale must be a finite number above 0"),
        ({"backend": "flash"}, ValueError, "Unknown backend 'flash'"),
    ],
)
def test_bad_input(framework, change, error, message):
    tree = framework.package.token_tree(framework.convert(np.array([[5, 6], [5, 7]])))
    given = {"query": zeros(3, 4, 8), "key": zeros(3, 2, 8), "value": zeros(3, 2, 8), "tree": tree, **change}
    with pytest.raises(error, match=message):
        framework.package.tree_attention(**{name: framework.convert(x) for name, x in given.items()})


def test_a_tree_whose_index_was_changed_is_refused(framework):
    tree = framework.package.token_tree(framework.convert(np.array([[5, 6], [5, 7]])))
    with pytest.raises(ValueError, match="does not describe a tree"):
        framework.package.tree_attention(*[framework.convert(zeros(3, 1, 8))] * 3, tree._replace(index=tree.index[1:]))
