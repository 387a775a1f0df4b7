"""Without a GPU: the kernels build for real ones and fit them, and each launch gets a kernel that suits it."""

import importlib.util
import json
import os

import pytest
from processes import HELPERS, run_all
from twins import require


def offline_triton(*arguments):
    require("triton")
    (output,) = run_all([[HELPERS / "offline_triton.py", *arguments]], TRITON_INTERPRET=None)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_triton(target):
    report = offline_triton(target, "every_kernel")
    assert set(report["kernels"]) == {
        f"{name}_kernel"
        for name in (
            *("row_stats", "row_gradient", "single_pass", "tile_stats", "merge_tiles", "group_norm"),
            *("sequence_terms", "summarize", "ratio_kl", "ratio_kl_slope", "delimit"),
            *("partition", "gather", "scale_chunk", "early_slopes", "scale"),
            *("dots", "entry_stats", "entry_gradient", "run_sums", "weighted_sums"),
            *("pair_stats", "sparse_terms", "overwrite"),
            *("vet_supports", "list_slots", "drop_repeats", "group", "listed_logits", "scale_rows"),
            *(("fused_matmul", "fused_gradient", "finish", "combine_tiles") if target == "sm90" else ()),
        )
    }
    if target == "sm90":
        assert (report["narrow"], report["compiled_by_a_schedule"]) == ([], 0)
        assert report["direct_launches_of_a_new_shape"] == 2 * 6  # every launch of two steps with reference logits


def test_every_fused_matmul_fits_shared_memory_and_overlaps_its_instructions():
    report = offline_triton("sm90", "fused_variants")
    assert 192 * 1024 <= min(report["shared_bytes"]) <= max(report["shared_bytes"]) <= 227 * 1024
    assert report["serialised"] == [False] * 16


def test_the_gradient_starts_its_loads_together_and_spills_nothing():
    *plain, capped = offline_triton("sm90", "gradient_schedules")
    assert plain == ["LL", "LL"]
    assert capped.count("L") == 2 and "S" not in capped


@pytest.mark.parametrize(
    ("target", "copies"), [("sm90", ["cp.async.bulk.tensor"]), ("sm86", ["cp.async.cg"]), ("gfx942", [])]
)
def test_attention_fits_each_gpu_and_loads_ahead(target, copies):
    report = offline_triton(target, "attention_variants")
    assert report["kernels"] == ["attend_kernel", "query_gradient_kernel", "key_gradient_kernel"]
    assert (report["copies"], report["compiled_by_a_new_tree"]) == ([copies] * 3, 0)
    assert report["counters_of_branches"] == 2  # the branch, and the first tile of queries that is not done


def test_on_rocm_a_large_tensor_does_not_get_a_small_one_s_kernel():
    assert offline_triton("gfx942", "small_then_large")["pointers_of_32_bits"] == [3, 3, 1]


@pytest.mark.parametrize(("version", "direct"), [("3.9.1", True), ("3.10.0", False), ("4.0.0", False)])
def test_an_untested_triton_does_its_own_launches(version, direct):
    assert offline_triton("sm90", "small_then_large", version)["direct"] == [direct] * 3


def test_pallas_is_chosen_on_an_h100_and_compiles_through_ptxas():
    require("pallas")
    if importlib.util.find_spec("jax_plugins") is None:
        (pytest.fail if os.environ.get("GRPO_REQUIRE_KERNELS") else pytest.skip)("needs JAX's CUDA plugin")
    run_all([[HELPERS / "offline_pallas.py"]], JAX_PLATFORMS="cpu")
