"""Polynomials for whole boxes, and proofs of their error. docs/theory/proof.md has the argument."""
