"""Open a saved result of any kind."""

from importlib import import_module
from typing import Any

from polycast.files.access import PathLike
from polycast.files.archive import read_archive

# The `kind` in a file's header, and the class that reads it. A file cannot name any other code.
_READERS = {
    "tube": ("polycast.dynamics.tube", "Tube"),
    "loop_verification": ("polycast.dynamics.loop_result", "LoopVerification"),
    "region_of_attraction": ("polycast.dynamics.attraction.region", "RegionOfAttraction"),
    "polynomial": ("polycast.api.polynomial", "Polynomial"),
    "piecewise": ("polycast.api.piecewise", "Piecewise"),
    "multilinear": ("polycast.api.multilinear", "Multilinear"),
    "sampled_multilinear": ("polycast.api.multilinear", "SampledMultilinear"),
    "regressor": ("polycast.machines.estimators", "PolynomialMachineRegressor"),
    "classifier": ("polycast.machines.estimators", "PolynomialMachineClassifier"),
}


def load(path: PathLike) -> Any:
    """Read a result or a trained machine that `save` wrote. Nothing in the file is run.

    Parameters
    ----------
    path : path-like
        A file of this or any earlier format version.

    Returns
    -------
    Polynomial, Piecewise, Multilinear or estimator
        The kind that was saved.

    Raises
    ------
    InputError
        If the file is missing or damaged.
    PolycastError
        If a later release of polycast wrote it.

    Examples
    --------
    >>> import tempfile
    >>> import polycast as pc
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     pc.Polynomial([1, 2], center=[0]).save(f"{directory}/p.npz")
    ...     print(pc.load(f"{directory}/p.npz"))
    y0 = 1 + 2*x0
    """
    with read_archive(path) as fields:
        module, name = _READERS[fields["kind"]]
        return getattr(import_module(module), name).from_fields(fields)
