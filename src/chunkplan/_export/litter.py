"""What file managers and network drives leave in a folder that they have shown."""

LITTER = r"\.DS_Store|\._.*|\.AppleDouble|(?i:Thumbs\.db|desktop\.ini)|\.directory|@eaDir"
"""A pattern for a whole name. It is nobody's work, and goes with an export that is replaced."""
