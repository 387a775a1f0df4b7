"""Our calls and the other implementations, as the benchmark runs them."""
