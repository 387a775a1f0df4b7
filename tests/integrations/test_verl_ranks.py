"""The Megatron engine, a sharded head, Ulysses and FSDP2, on one rank and on two. `verl_ranks.py` holds the checks."""

from pathlib import Path


def test_every_check_passes_on_one_and_two_ranks(python):
    done = python(Path(__file__).with_name("verl_ranks.py"), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr[-6000:]
    for rank, degree in [(0, 1), (0, 2), (1, 2)]:
        assert f"Rank {rank} of {degree} passed" in done.stdout
