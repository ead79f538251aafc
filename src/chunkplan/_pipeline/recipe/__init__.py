"""Recipes: pipelines as YAML, and as Python.

`describe` makes a `Document` of a pipeline, which `write` or `python` turns into text. The other
way, `tree` and `check` make one of text, and `build` opens it. Only `files` reads or writes a file.
"""

from chunkplan._pipeline.recipe.build import Recipe
from chunkplan._pipeline.recipe.document import Step
from chunkplan._pipeline.recipe.files import SUFFIXES, from_text, read, save
from chunkplan._pipeline.recipe.python import as_python
from chunkplan._pipeline.recipe.write import as_text, why_source_unsaveable, why_unsaveable

__all__ = [
    "SUFFIXES",
    "Recipe",
    "Step",
    "as_python",
    "as_text",
    "from_text",
    "read",
    "save",
    "why_source_unsaveable",
    "why_unsaveable",
]
