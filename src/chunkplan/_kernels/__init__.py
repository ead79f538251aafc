"""Kernel sources for each device, and their compilation."""
