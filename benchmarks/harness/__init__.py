"""How the benchmarks measure and report. It knows nothing of what they measure."""
