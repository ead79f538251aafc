"""Filters and reductions, written once in the IR for every device."""
