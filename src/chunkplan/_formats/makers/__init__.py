"""Adapters to the libraries that read instrument makers' formats."""
