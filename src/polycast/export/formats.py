"""The table of export formats, and writing their files."""

import inspect
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from polycast.base.errors import InputError
from polycast.export.c import HEADER_MARKER, CFiles
from polycast.files.access import PathLike, as_path, atomic_write
from polycast.ir.lowering import adopt_data_box
from polycast.polynomial.representation import ResultLike, as_representation

# The module of each format, whose `to_<format>(representation, **options)` returns the content.
_MODULES = {
    "c": "c", "python": "scripts", "matlab": "scripts", "onnx": "onnx",
    "latex": "listings", "json": "listings", "csv": "listings",
}  # fmt: skip
FORMATS = tuple(_MODULES)
C_SUFFIXES = (".c", ".cc", ".cpp")


def export(
    result: ResultLike, to: str, path: PathLike | None = None, **options: object
) -> str | bytes:
    """Write a result as code or data for another tool.

    Parameters
    ----------
    result : result or trained machine
    to : {"c", "python", "matlab", "onnx", "latex", "json", "csv"}
    path : path, optional
        The file to write. Beside a ``.c``, ``.cc`` or ``.cpp`` file, "c" also writes a ``.h``.
    **options
        name : str
            For "c", the prefix of the functions; for "matlab", the function (by default the stem
            of `path`).
        precision : {"double", "float", "int32"}
            For "c". By default the precision that was proved, or else "double".
        input_scale, output_scale : array_like
            For "c" in int32: value = integer * scale. By default those proved, or powers of two.
        jacobian : bool
            For "c": add a function for the Jacobian.
        clamp : bool
            For "c": move an input outside the box to its nearest point.
        extrapolate : bool
            For "onnx": return values outside the region, not NaN.
        digits, max_terms : int
            For "latex": shorten the formulas.

    Returns
    -------
    str or bytes
        The content of the file; bytes for "onnx".

    Raises
    ------
    InputError
        If the format cannot express the result, or the export would void its proof.
    TooLargeError
        If the result is above the format's size limit.

    Examples
    --------
    >>> import polycast as pc
    >>> x, y = pc.variables(2)
    >>> source = pc.export.export(x * y + 1, "c", name="law", precision="float")
    >>> "int law_eval(const float x[2], float y[1])" in source
    True
    """
    if not isinstance(to, str) or (to := to.lower()) not in FORMATS:
        raise InputError(f"There is no format {to!r}. Use one of: {', '.join(FORMATS)}.")
    emit = getattr(import_module(f"polycast.export.{_MODULES[to]}"), f"to_{to}")
    parameters = list(inspect.signature(emit).parameters)[1:]
    if unknown := sorted(set(options) - set(parameters)):
        raise InputError(
            f"The {to} format has no option {unknown[0]!r}; it has "
            f"{', '.join(parameters) or 'none'}. Omit it."
        )
    target = None if path is None else Path(as_path(path))
    if to == "matlab" and target is not None:  # MATLAB calls a function by the name of its file
        options.setdefault("name", target.stem)
    is_listing = _MODULES[to] == "listings"
    p = as_representation(result, partial=is_listing)
    files: str | bytes | CFiles = emit(p if is_listing else adopt_data_box(p), **options)
    content = files.source if isinstance(files, CFiles) else files
    if target is not None:
        with atomic_write(target) as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
            if isinstance(files, CFiles) and (header_path := find_header_path(target)):
                _write_header(header_path, files.header)
    return content


def find_header_path(source_path: Path) -> Path | None:
    """Return the path of the header beside a C source, or None for any other kind of file."""
    return source_path.with_suffix(".h") if source_path.suffix.lower() in C_SUFFIXES else None


def is_generated_header(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(len(HEADER_MARKER)) == HEADER_MARKER.encode()
    return False


def _write_header(path: Path, text: str) -> None:
    if path.exists() and not is_generated_header(path):
        warnings.warn(f"{path} was not written by polycast, so it is left as it is.", stacklevel=4)
        return
    with atomic_write(path) as stream:
        stream.write(text.encode())
