"""Generated logs with a planted signal, for demos, tests and benchmarks."""
