"""The public names exist, and nothing heavy is imported before it is needed."""

import subprocess
import sys

import pytest

import polycast as pc

FRAMEWORKS = {"torch", "keras", "jax", "sklearn", "matplotlib", "sympy", "casadi", "dask", "pandas"}


def imported_by(code):
    """The top-level packages that a new process holds after running `code`."""
    script = f"{code}\nimport sys\nprint(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {name.partition(".")[0] for name in done.stderr.split()}


@pytest.mark.parametrize("name", pc.__all__)
def test_public_name_resolves_with_docstring(name):
    assert getattr(pc, name).__doc__


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="taylr"):
        pc.taylr  # noqa: B018


def test_public_errors_derive_from_polycast_error():
    errors = [getattr(pc, name) for name in pc.__all__ if name.endswith("Error")]
    assert errors and all(issubclass(error, pc.PolycastError) for error in errors)


def test_importing_polycast_and_asking_for_help_load_nothing_heavy():
    loaded = imported_by("import polycast.cli; assert polycast.cli.main(['--help']) == 0")
    assert "typer" in loaded
    assert not loaded & {"numpy", "numba", "scipy", "onnx", *FRAMEWORKS}


def test_core_imports_no_framework():
    code = "from polycast import approximate, bounds, load, load_model, multilinear, taylor"
    assert not imported_by(code) & FRAMEWORKS


def test_saved_results_are_shown_and_exported_without_numba(tmp_path):
    from polycast.polynomial.tree import Tree

    results = {
        "dense": pc.Polynomial([1, 2, 3], [0]),
        "pieces": pc.Piecewise(pc.Box([0], [1]), Tree.single_piece(), [[[1], [2]]]),
        "subsets": pc.Multilinear([1, 2], ["a"]),
    }
    lines = ["from polycast.cli import main"]
    for name, result in results.items():
        result.save(path := str(tmp_path / f"{name}.npz"))
        lines += [f"assert main(['export', {path!r}, '--to', 'c']) == 0"]
        lines += [f"assert main(['show', {path!r}]) == 0"]
    assert not imported_by("\n".join(lines)) & {"numba", "pandas"}
