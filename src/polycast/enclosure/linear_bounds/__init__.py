"""Backward linear bounds (CROWN) with rounding included; see docs/theory/linear-bounds.md."""
