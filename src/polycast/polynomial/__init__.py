"""Polynomials as values. Nothing here knows how one was made."""
