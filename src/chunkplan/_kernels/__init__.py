"""The kernel compiler: formulas and filters become one IR, are fused, and are rendered."""
