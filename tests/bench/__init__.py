"""The benchmarks. tests/bench/run.sh starts them, and docs/performance.md gives the method."""
