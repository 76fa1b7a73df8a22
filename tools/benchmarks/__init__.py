"""The suites of tools/benchmark.py."""
