"""Turn a trained model into an explicit polynomial, and know how far to trust it."""

import lazy_loader

# __init__.pyi lists the public names. Each loads on first use, so that the command starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
