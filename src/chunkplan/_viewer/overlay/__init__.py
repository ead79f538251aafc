"""The plan, painted over the image."""
