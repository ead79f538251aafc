"""The numbers that tell the kernel of runs what to do. Its callers must not load numba."""

FIND, JOIN, PAINT, READ = range(4)

LABELS = 0
"""A run has one value, which is not zero."""
EVERYTHING = 1
"""A run has one value, which may be zero."""
FOREGROUND = 2
"""A run has any values but zero, and counts as ones."""
BACKGROUND = 3
"""A run has zeros, and counts as ones."""
