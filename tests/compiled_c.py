"""Exported C, compiled strictly and called through ctypes; and results with every stage."""

import ctypes
import re
import shutil
import subprocess
from dataclasses import replace
from fractions import Fraction
from itertools import count

import numpy as np
import pytest
from results import make_random_piecewise

import polycast as pc
from polycast.polynomial.box import BoxUnion
from polycast.polynomial.proof import FixedPointFormat, Proof
from polycast.polynomial.representation import Rotation

WARNINGS = ["-pedantic", "-Wall", "-Wextra", "-Werror", "-Wconversion", "-Wshadow"]
STRICT_GCC = ["gcc", "-std=c99", "-Wdouble-promotion", *WARNINGS]
DTYPES = {"double": np.float64, "float": np.float32, "int32": np.int32}
STAGES = ("union", "rotation", "blend", "clip", "sparse")
_LIBRARY_NUMBERS = count()

_BATCH_DRIVER = """
void run_batch(const TYPE *x, TYPE *y, int *status, long count);
void run_batch(const TYPE *x, TYPE *y, int *status, long count)
{
    for (long k = 0; k < count; ++k)
        status[k] = polynomial_eval(x + k * INPUTS, y + k * OUTPUTS);
}
"""


def require_tool(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not installed")


class CompiledExport:
    """Linked against nothing, so a call to any library fails. Undefined behaviour traps."""

    def __init__(self, directory, result, precision="double", flags=(), **options):
        self.source = pc.export.export(result, "c", precision=precision, **options)
        self.dtype, self.output_count = DTYPES[precision], result.n_outputs
        self.bound = [Fraction(b) for b in re.findall(r"y\[\d+\]  (\d\.\d\de\S+)", self.source)]
        library = directory / f"export{next(_LIBRARY_NUMBERS)}.so"
        command = [
            *STRICT_GCC, *flags, "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error",
            f"-DTYPE={precision.replace('int32', 'int32_t')}", f"-DINPUTS={result.n_inputs}",
            f"-DOUTPUTS={result.n_outputs}", "-DPOLYNOMIAL_SELF_TEST", "-shared", "-fPIC",
            "-nostdlib", "-fno-stack-protector", "-Wl,--no-undefined", "-xc", "-", "-o", library,
        ]  # fmt: skip
        subprocess.run(command, input=self.source + _BATCH_DRIVER, text=True, check=True)
        self.library = ctypes.CDLL(library)

    def __call__(self, points):
        """Return (statuses, y) for (n, inputs) points."""
        x = np.ascontiguousarray(points, self.dtype)
        y, statuses = np.empty((len(x), self.output_count), self.dtype), np.empty(len(x), np.intc)
        self.library.run_batch(x.ctypes, y.ctypes, statuses.ctypes, ctypes.c_long(len(x)))
        return statuses, y

    def compute_jacobian(self, point):
        x = np.array(point, self.dtype)
        jacobian = np.empty((self.output_count, len(x)), self.dtype)
        self.library.polynomial_jacobian(x.ctypes, jacobian.ctypes)
        return jacobian

    def run_self_test(self):
        return self.library.polynomial_self_test()


def with_fixed_point(result, input_scale, output_scale, *word_sizes):
    """Return `result` as if it had been proved in int32 with this format."""
    scales = (
        np.full(result.n_inputs, input_scale, float),
        np.full(result.n_outputs, output_scale, float),
    )
    proof = Proof("0" * 64, precision="int32", fixed_point=FixedPointFormat(*scales, *word_sizes))
    return pc.Piecewise.from_representation(replace(result.representation, proof=proof))


def build_staged_result(*stages, seed=0):
    """Return seven pieces that do not meet, in three inputs, with these `STAGES`."""
    box = pc.Box([4.1, -0.6, -1.7], [5.3, 0.3, 0.6])
    p, rng = make_random_piecewise(seed, box).representation, np.random.default_rng(seed)
    lower, upper = p.get_piece_bounds()
    overlap = box.width / 16
    p = replace(p, overlap=overlap, cells=np.stack([lower - overlap, upper + overlap]))
    if "rotation" in stages:  # the region becomes a small box, which maps into the tree's box
        matrix, origin = np.array([[0.6, 0.8, 0], [-0.3, 0.2, 0.1], [0.5, 0, 1.1]]), [7.1, 0, -3.3]
        shift = np.linalg.solve(matrix, box.center)
        box = pc.Box(np.add(origin, shift) - 0.4, np.add(origin, shift) + 0.4)
        p = replace(p, box=box, rotation=Rotation(np.array(origin), matrix))
    if "union" in stages:
        lowers, uppers = np.array([box.lower, box.center]), np.array([box.center, box.upper])
        p = replace(p, union=BoxUnion(lowers, uppers))
    if "clip" in stages:
        p = replace(p, clip=np.array([[-0.7, -np.inf], [0.3, 0.1]]))
    if "sparse" in stages:
        p = replace(p, coefficients=p.coefficients * (rng.random(p.coefficients.shape) < 0.2))
    return pc.Piecewise.from_representation(replace(p, blend="blend" in stages))
