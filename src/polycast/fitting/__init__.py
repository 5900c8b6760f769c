"""Polynomials fitted to data. Nothing about such a fit is proved."""
