"""Speed and memory of both twins. Start with `python benchmarks/benchmark_grpo_loss.py --help`."""
