"""One module per command, named after it: a function `command`, and `EXAMPLES` for its help.

`--help` imports every module here, so each imports NumPy and the library inside its functions.
"""
