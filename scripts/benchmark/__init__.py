"""The parts of scripts/bench.py. Child processes import this package, so it imports nothing itself."""
