"""The papers' tables and figures, and the benchmarks. Not installed."""
