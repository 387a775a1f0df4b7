"""As a script: compiles the Pallas kernels through ptxas for an H100 that is not there, and checks them.

It needs JAX's CUDA plugin, and nothing else that the jax-cuda extra does not install. No backend is named, so it
also checks which one a user of that extra gets. Arguments name the cases to compile, by default all.
"""

import sys
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

import grpo_jax

H100 = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    gpu_device_info {
        cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
        core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        registers_per_core_limit: 65536  registers_per_block_limit: 65536
        shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
        l2_cache_size: 52428800  memory_bandwidth: 3352320000000  device_memory_size: 85000000000
    }
"""
B, T = 2, 256


def pretend_an_h100():
    """Returns the device to compile for."""
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    client = SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
    local = SimpleNamespace(platform="gpu", device_kind="H100", compute_capability="9.0", core_count=132, client=client)
    jax.local_devices, jax.default_backend = lambda **_: [local], lambda: "gpu"
    return topology.devices[0]


def from_logits(vocab, function=grpo_jax.grpo_loss, dtype=jnp.bfloat16, **options):
    def loss(logits, ids, logps):
        return function(logits, None, ids, logps, advantages=logps, ref_logps=logps, beta=0.1, **options)

    return loss, [((B, T, vocab), dtype)]


def distilling(vocab, function=grpo_jax.grpo_loss, **options):
    def loss(logits, ids, logps):
        return function(logits, logits[::-1], ids, beta=0.1, **options)

    return loss, [((B, T, vocab), jnp.bfloat16)]


def from_a_head(vocab, width, dtype=jnp.bfloat16, supports=0, **options):
    def loss(hidden, weight, ids, logps):
        given = {"support_ids": jnp.tile(ids[..., None], supports)} if supports else {}
        return grpo_jax.linear_grpo_loss(
            hidden, weight, bias=weight[:, 0], action_ids=ids, advantages=logps, **given, **options
        )

    return loss, [((B, T, width), jnp.bfloat16), ((vocab, width), dtype)]


def cases(device):
    """The fused matmul's shared memory depends on what it holds, and in which dtype. Lowering checks that it fits.

    Without an entropy bonus, a step also has the variant that holds nothing, for the tokens without a gradient.
    """
    sharded = {"mesh": jax.sharding.Mesh([device], "x"), "logits_spec": jax.P()}
    forward = {"kl_estimator": "exact_forward", "softcap": 30.0, "entropy_coef": 0.1, "vocab_size": 2000}
    return {
        "single pass": from_logits(151936, single_pass=True),
        "narrow single pass": from_logits(40, single_pass=True, surrogate="sapo", entropy_coef=0.1),
        "two passes": from_logits(50257, dtype=jnp.float32, softcap=30.0, entropy_coef=0.1, vocab_size=50000),
        "tiles": from_logits(18992, grpo_jax.distributed_grpo_loss, **sharded),
        "exact KL": distilling(151936, kl_estimator="exact"),
        "exact KL by tiles": distilling(2002, grpo_jax.distributed_grpo_loss, **sharded, **forward, num_vocab_tiles=2),
        "exponentials": from_a_head(151936, 1536, softcap=30.0),
        "bfloat16 logits": from_a_head(50257, 100, entropy_coef=0.1),
        "float32 logits": from_a_head(50257, 100, entropy_coef=0.1, softcap=30.0, logits_dtype="float32"),
        "a walk": from_a_head(50257, 100, entropy_coef=0.1, softcap=30.0, single_pass=False, chunk_tokens=256),
        "supports": from_a_head(50257, 1536, jnp.float32, supports=2),
    }


def compiled_kernels(loss, leaves, device):
    def step(*arguments):
        result = loss(*arguments)
        return result.loss, result

    on_device = jax.sharding.make_single_device_sharding(device)
    shapes = [*leaves, ((B, T), jnp.int32), ((B, T), jnp.float32)]
    function = jax.jit(jax.grad(step, range(len(leaves)), has_aux=True))
    lowered = function.lower(*(jax.ShapeDtypeStruct(*shape, sharding=on_device) for shape in shapes))
    kernels = lowered.compile().as_text().count('custom_call_target="mosaic_gpu')
    return lowered.out_info[1].provenance["backend"], kernels


def attention_kernels(device, width, value_width, sharded=False, **options):
    def total(operands, tree):
        *heads, sinks = operands
        return grpo_jax.tree_attention(*heads, tree, sinks=sinks, **options).sum()

    gradient, mesh = jax.grad(total), jax.sharding.Mesh([device], "x")
    if sharded:
        gradient = jax.shard_map(gradient, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    shapes = (1001, 6, width), (1001, 2, width), (1001, 2, value_width), (6,)
    given = [np.zeros(shape, jnp.bfloat16) for shape in shapes], grpo_jax.token_tree(np.ones((2, 900), int), size=1001)
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P())), given
    )
    return jax.jit(gradient).lower(*placed).compile().as_text().count('custom_call_target="mosaic_gpu')


ATTENTION = {
    "heads of 64": ((64, 64), {"window": 128}),
    "heads of 128": ((128, 128), {"sharded": True}),
    "latent attention": ((192, 128), {}),
    "heads of 256": ((256, 256), {"window": 128, "softcap": 50.0}),
}

if __name__ == "__main__":
    warnings.filterwarnings("error", "Using the slower")
    device = pretend_an_h100()
    known = cases(device)
    for name in sys.argv[1:] or [*known, *ATTENTION]:
        if name in ATTENTION:
            backend, kernels = "pallas", attention_kernels(device, *ATTENTION[name][0], **ATTENTION[name][1])
        else:
            backend, kernels = compiled_kernels(*known[name], device)
        print(f"{name}: {kernels} kernels of {backend}")
        assert backend == "pallas" and kernels >= 2
