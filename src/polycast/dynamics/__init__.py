"""Dynamical systems: roll-outs, flow maps, equilibria, control, and proofs about closed loops."""

import lazy_loader

# __init__.pyi lists the public names. Each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
