"""The bounding arithmetic, and no heuristic. docs/theory/proof.md has the argument."""
