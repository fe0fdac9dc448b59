"""The read benchmark, for Linux. `tools/bench.py` runs it."""
