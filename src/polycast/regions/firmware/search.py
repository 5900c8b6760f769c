"""The cheapest form that meets a tolerance on a chip.

The candidates are the result of the ordinary search, and one grid from each family: a polynomial of
some order per cell, or a spline. Each family is refined until its samples meet the tolerance. The
candidates are ranked by their estimated cost, and proved in that order.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError, PolycastError
from polycast.enclosure.code_rounding import bound_program_error
from polycast.enclosure.integer_rounding import is_table_monotone
from polycast.enclosure.monotonicity import prove_monotone
from polycast.enclosure.reference import build_reference
from polycast.files.access import PathLike
from polycast.importers import check_source
from polycast.ir.lowering import lower_representation
from polycast.ir.scales import NARROW_RESOLUTION, choose_input_scale
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import Box, get_hull
from polycast.polynomial.representation import Representation
from polycast.regions.approximation.refinement import approximate_model
from polycast.regions.approximation.request import Request
from polycast.regions.budget import BudgetError, Deadline, limit_blas_and_ignore_overflow
from polycast.regions.error_search import ErrorSearch
from polycast.regions.firmware.directions import find_directions
from polycast.regions.firmware.formats import Variant, list_integer_variants
from polycast.regions.firmware.grid_search import GridFamily, add_seam_steps, refine_grid
from polycast.regions.firmware.grids import Grid
from polycast.regions.firmware.options import FirmwareOptions
from polycast.regions.problem import BoundingProblem

MAX_GRID_VARIABLES, MAX_CELL_ORDER = 4, 3
MAX_FIT_SECONDS, MAX_FIT_SAMPLES = 0.5, 2**20  # of one grid, by the machine-independent estimate
MAX_FLASH_RATIO = 8  # a grid this much larger than the smallest candidate is not worth its speed
SMALL_BYTES = 2**12
# Fractions of the remaining time for an ordinary search, given a small candidate or any other.
SHORT_TIME, LONG_TIME = 0.1, 0.5
# Fractions of the tolerance: for sampled and for proved errors with the code's rounding, and what
# the ordinary search leaves to integer rounding.
SAMPLED_FRACTION, PROVED_FRACTION, ROUNDING_FRACTION = 0.95, 0.99, 0.06
TILT_FRACTION = 0.02  # the least change of a monotone spline, so that its slope is provable


class Candidate(NamedTuple):
    representation: Representation
    variant: Variant
    family: Iterator[list[Candidate]] | None  # yields the variants of finer grids


def approximate_for_firmware(
    request: Request,
    options: FirmwareOptions,
    deadline: Deadline,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> Representation:
    """As `approximate_model`, with int32, a flash budget or monotone outputs."""
    with limit_blas_and_ignore_overflow():
        search = _FirmwareSearch(request, options, deadline)
        search.add_grids()
        search.add_trees(executor, checkpoint)
        search.problem.set_executor(executor, None, "approximate", {})
        best = search.prove_best()
    if best is None:
        raise search.explain_failure()
    if options.max_bytes is not None and best.variant.cost.flash_bytes > options.max_bytes:
        raise BudgetError(search.describe_excess(best), best.representation)
    return best.representation


class _FirmwareSearch:
    def __init__(self, request: Request, options: FirmwareOptions, deadline: Deadline) -> None:
        assert request.tolerance is not None
        self.request, self.options, self.deadline = request, options, deadline
        self.model, self.tolerance, self.box = (
            request.model,
            request.tolerance,
            get_hull(request.region),
        )
        self.is_integer = request.precision == "int32"
        self.problem = BoundingProblem(self.model.graph, self.box)
        self.candidates: list[Candidate] = []
        self.rejected_totals: list[Floats] = []  # the least tol of each variant that missed
        self.failure: PolycastError | None = None  # why some search found no candidate
        self.allows_grids = (
            isinstance(request.region, Box)
            and request.through is None
            and not request.convert_inputs
            and 0 < self.problem.n_variables <= MAX_GRID_VARIABLES
        )
        if options.monotone and not isinstance(request.region, Box):
            raise InputError("monotone (--monotone) needs one box as the region, not a list.")
        if self.is_integer and (options.monotone or request.blend) and not self.allows_grids:
            raise InputError(
                "In int32, monotone and blend need a table: one box with 1 to "
                f"{MAX_GRID_VARIABLES} varying inputs, and no `through`. Use float."
            )
        if options.output_scale is not None:
            _require_resolution(options.output_scale, self.tolerance)
        self.signs = find_directions(self.model, self.box, options.monotone, self.tolerance)
        self.claims = tuple(
            (i, j, int(self.signs[i, j])) for i, j in np.argwhere(self.signs).tolist()
        )

    def add_grids(self) -> None:
        """Add the coarsest sufficient grid of each family that can keep the requested claims."""
        if not self.allows_grids or not (self.is_integer or self.claims):
            return
        self.problem.compile_kernels(self.problem.has_kinks)
        self.deadline.restart()
        order, families = self.request.order, list[GridFamily]()
        if self.is_integer and not (self.claims or self.request.blend):
            families += map(GridFamily, range(MAX_CELL_ORDER, -1, -1) if order is None else [order])
        for degree in [1] if self.is_integer else range(MAX_CELL_ORDER, 0, -1):
            if order is None or degree * self.problem.n_variables <= order:
                families.append(GridFamily(degree, self.signs * TILT_FRACTION * self.tolerance))
        input_scale = self.options.input_scale
        if self.is_integer and input_scale is None:
            magnitudes = np.abs(self.model(self.box.sample(256))).max(axis=0)
            is_narrow = (self.tolerance >= NARROW_RESOLUTION / 4 * magnitudes).all()
            input_scale = choose_input_scale(self.box, 32 if is_narrow else 64)
        if (grid := Grid.from_box(self.box, input_scale)).counts:
            for family in families:
                self._add_next_grid(self._list_grid_candidates(grid, family))

    def _add_next_grid(self, family: Iterator[list[Candidate]]) -> None:
        self.candidates += [candidate._replace(family=family) for candidate in next(family, [])]

    def _list_grid_candidates(self, grid: Grid, family: GridFamily) -> Iterator[list[Candidate]]:
        sample_count = min(MAX_FIT_SAMPLES, MAX_FIT_SECONDS / max(self.problem.point_seconds, 1e-9))
        max_sampled_cells = sample_count / family.count_cell_samples(len(grid.counts))

        def get_max_cells() -> float:
            max_cells = self._count_useful_pieces(family.count_cell_values(len(grid.counts)))
            return 0 if self.deadline.is_expired() else min(max_cells, max_sampled_cells)

        target = SAMPLED_FRACTION * self.tolerance
        for fit in refine_grid(self.model, grid, family, target, get_max_cells):
            p = fit.build_representation(self.model)
            if not self.is_integer:
                p = add_seam_steps(p, fit.grid, self.signs)
            if candidates := self._list_candidates(p, grid.scale, family.slopes is not None):
                yield candidates

    def _count_useful_pieces(self, value_count: int) -> int:
        """Return the most pieces, of `value_count` values per output, that could be chosen."""
        smallest = min((c.variant.cost.flash_bytes for c in self.candidates), default=math.inf)
        max_bytes = max(MAX_FLASH_RATIO * smallest, self.options.max_bytes or 0)
        return int(min(self.request.max_pieces, max_bytes / (value_count * self.model.n_outputs)))

    def _list_candidates(
        self, p: Representation, input_scale: Floats | None, is_spline: bool = False
    ) -> list[Candidate]:
        """Return the variants of `p` whose rounding leaves room for its error."""
        candidates: list[Candidate] = []
        assert p.observed_error is not None
        try:
            for variant in self._list_variants(p, input_scale, is_spline):
                if p.error_bounds is None:
                    total = (p.observed_error + variant.rounding) / SAMPLED_FRACTION
                else:
                    total = bound_program_error(variant.program)
                if (total <= self.tolerance).all():
                    candidates.append(Candidate(p, variant, None))
                else:
                    self.rejected_totals.append(total)
        except InputError as error:  # this form overflows; another may not
            self.failure = error
        return candidates

    def _list_variants(
        self, p: Representation, input_scale: Floats | None, is_spline: bool
    ) -> Iterable[Variant]:
        precision, convert_inputs = self.request.precision or "double", self.request.convert_inputs
        if not self.is_integer:
            program = lower_representation(p, precision, convert_inputs=convert_inputs)
            return [Variant.from_program(program)]
        return list_integer_variants(
            p, self.tolerance, input_scale, self.options.output_scale,
            interpolate=is_spline, convert_inputs=convert_inputs,
        )  # fmt: skip

    def add_trees(self, executor: Executor | None, checkpoint: PathLike | None) -> None:
        """Add the result of the ordinary search. That search minimises bytes alone, so for int32
        also add pieces of a low order, which take fewer instructions."""
        request = self.request
        if self.is_integer and (self.claims or request.blend):
            return
        if self.is_integer:
            resolution = 0 if self.options.output_scale is None else self.options.output_scale / 2
            tolerance = (1 - ROUNDING_FRACTION) * (self.tolerance - resolution)
            request = replace(request, tolerance=tolerance, rotate=False)
        if self.claims:  # seams are proved monotone only on grids
            request = replace(request, max_pieces=1, rotate=False, clip=False, blend=False)
        p = self._add_tree(request, executor, checkpoint)
        order = 2 if self.problem.n_variables <= 2 else 3
        if self.is_integer and request.order is None and p and p.n_pieces > 1 and p.order > order:
            value_count = 4 * math.comb(self.problem.n_variables + order, order)
            max_pieces = max(1, self._count_useful_pieces(value_count))
            self._add_tree(replace(request, order=order, max_pieces=max_pieces), executor, None)

    def _add_tree(
        self, request: Request, executor: Executor | None, checkpoint: PathLike | None
    ) -> Representation | None:
        deadline = self.deadline
        if self.candidates and deadline.limit < math.inf:
            is_short = any(c.variant.cost.flash_bytes <= SMALL_BYTES for c in self.candidates)
            fraction = SHORT_TIME if is_short else LONG_TIME
            deadline = Deadline(max(fraction * deadline.remaining_seconds, 1e-3))
        try:
            p = approximate_model(request, deadline, executor, checkpoint)
        except (BudgetError, InputError) as error:
            if not self.claims:
                self.failure = error
            return None
        self.candidates += self._list_candidates(p, self.options.input_scale)
        return p

    def _rank(self, candidate: Candidate) -> tuple[int, ...]:
        cost, max_bytes = candidate.variant.cost, self.options.max_bytes
        if max_bytes is None:
            return (cost.product if self.is_integer else cost.flash_bytes,)
        is_too_large = cost.flash_bytes > max_bytes
        return (
            is_too_large,
            cost.flash_bytes if is_too_large else cost.instruction_count,
            cost.flash_bytes,
        )

    def prove_best(self) -> Candidate | None:
        """Return the first candidate in rank that can be proved, with its proof attached."""
        while self.candidates:
            best = min(self.candidates, key=self._rank)
            self.candidates = [c for c in self.candidates if c is not best]
            p, program = best.representation, best.variant.program
            if self.is_integer:
                is_monotone = all(is_table_monotone(program, *claim) for claim in self.claims)
            else:
                is_monotone = all(prove_monotone(p, *claim) for claim in self.claims)
            if is_monotone and p.error_bounds is None:
                p = self._prove_error(p, PROVED_FRACTION * self.tolerance - best.variant.rounding)
            if is_monotone and p.error_bounds is not None:
                proof = self.request.build_proof()
                proof = replace(proof, fixed_point=program.fixed_point, monotone=self.claims)
                return best._replace(representation=replace(p, proof=proof))
            if best.family is not None and all(
                c.family is not best.family for c in self.candidates
            ):
                self._add_next_grid(best.family)
        return None

    def _prove_error(self, p: Representation, goals: Floats) -> Representation:
        """Return `p`, with error bounds if they are proved within `goals`."""
        assert p.observed_error is not None
        (lower, upper), inputs = p.get_piece_bounds(), np.array(p.terms.variables)
        parts = p.coefficients, p.centers[:, inputs], p.order, inputs
        reference = build_reference(*parts, lower, upper, self.problem.variables)
        search = ErrorSearch(self.problem, reference, lower, upper)

        def get_goals(observed: Floats) -> Floats:
            return np.full_like(goals, np.inf) if (observed >= goals).any() else goals

        search.run(get_goals, self.deadline, "Proving")
        if not (search.bounds <= goals).all():
            return p
        ranking = np.argsort(-(search.observed / goals).ravel())
        check_source(
            self.model,
            self.box.lower,
            self.box.upper,
            search.witnesses.reshape(-1, p.n_inputs)[ranking],
        )
        observed = np.maximum(p.observed_error, search.observed.max(axis=(0, 1)))
        return replace(p, error_bounds=search.bounds.max(axis=1), observed_error=observed)

    def describe_excess(self, best: Candidate) -> str:
        return (
            f"max_bytes={self.options.max_bytes:,} cannot be met: at tol={self.tolerance.min():g}, "
            f"the smallest form takes about {best.variant.cost.flash_bytes:,} bytes of code and "
            "data. Raise max_bytes (--max-bytes) to that, or raise tol. The error's `result` holds "
            "that form (or use --partial)."
        )

    def explain_failure(self) -> PolycastError:
        if self.rejected_totals:
            total = min(self.rejected_totals, key=lambda errors: (errors / self.tolerance).max())
            j = int(np.argmax(total / self.tolerance))
            return InputError(
                f"tol={self.tolerance[j]:g} leaves no room for the rounding of "
                f"{self.model.output_names[j]!r} in {self.request.precision}: the best form found "
                f"needs about {total[j]:.3g}. Raise tol, or give finer scales."
            )
        return self.failure or BudgetError(
            f"No {'monotone ' * bool(self.claims)}form was proved within "
            f"tol={self.tolerance.min():g}, max_pieces={self.request.max_pieces:,} and "
            f"time_limit={self.deadline.limit:g}. Raise one of them, or give a smaller box."
        )


def _require_resolution(output_scale: Floats, tolerance: Floats) -> None:
    if (is_coarse := tolerance * SAMPLED_FRACTION <= output_scale / 2).any():
        j = int(is_coarse.argmax())
        raise InputError(
            f"tol={tolerance[j]:g} cannot be met with output_scale[{j}]={output_scale[j]:g}: "
            f"rounding to a count alone errs by {output_scale[j] / 2:g}. Raise tol above "
            f"{output_scale[j] / 2 / SAMPLED_FRACTION:.3g}, or give a smaller output_scale."
        )
