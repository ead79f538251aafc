"""The `Op` and `Source` contracts, cutting ops into stages, and the plan."""
