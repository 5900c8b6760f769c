"""Polynomials as readable text and as LaTeX. A user's names stay text in both."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, as_count
from polycast.polynomial.representation import Representation

MAX_SHOWN_PIECES = 3  # shown when the terms are cut short too
TERMS_PER_LINE = 3  # of LaTeX, which does not break lines itself


def escape_name(name: str) -> str:
    """Return a user's name, with control characters shown as escapes."""
    return name if name.isprintable() else repr(name)


def format_latex_name(name: str) -> str:
    """Format a name for math mode, in commands that LaTeX, MathJax and KaTeX all know."""
    if match := re.fullmatch(r"([A-Za-z])([0-9]*)", name):
        return f"{match[1]}_{{{match[2]}}}" if match[2] else name
    return r"\mathrm{" + "".join(map(_format_latex_character, name)) + "}"


def _format_latex_character(character: str) -> str:
    if character.isascii() and (character.isalnum() or character in ".,:;()[]/+-=*!?"):
        return character
    if character in "_%#&{} ":
        return "\\" + character
    if "α" <= character <= "ω" and (letter := _GREEK[ord(character) - ord("α")]):
        return f"{{\\{letter}}}"
    return f"[U{ord(character):04X}]"  # nothing else is safe in every engine, and in a notebook


_GREEK = (
    "alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "iota", "kappa", "lambda",
    "mu", "nu", "xi", "", "pi", "rho", "varsigma", "sigma", "tau", "upsilon", "phi", "chi", "psi",
    "omega",
)  # fmt: skip


class Notation(NamedTuple):
    name: Callable[[str], str]
    exponent: str  # of a factor
    power_of_ten: str  # replaces "e-05"
    times: str
    more: str
    infinity: str

    def format_number(self, value: float, digits: int) -> str:
        """With 17 digits or more, give the shortest text that reads back exactly."""
        if np.isinf(value):
            return "-" * bool(value < 0) + self.infinity
        text = repr(float(value)).removesuffix(".0") if digits >= 17 else f"{value:.{digits}g}"
        return re.sub(r"e\+?(-?)0*(\d+)", self.power_of_ten, text) if "e" in text else text

    def format_monomials(
        self, p: Representation, piece: int, terms: ArrayLike, digits: int = 17
    ) -> list[str]:
        """Format these terms of one piece; the constant term is the empty text."""
        names = list_axis_names(p)

        @cache
        def format_factor(i: int, power: int) -> str:
            text = self.format_offset(names[i], p.centers[piece, i], digits)
            return text + (self.exponent.format(power) if power > 1 else "")

        powers = p.terms.get_powers(terms)
        return [self.times.join(starmap(format_factor, term.items())) for term in powers]

    def format_offset(self, name: str, center: float, digits: int) -> str:
        sign, number = "-" if center > 0 else "+", self.format_number(abs(center), digits)
        return f"({self.name(name)} {sign} {number})" if center else self.name(name)

    def format_products(self, values: Floats, factors: list[str], digits: int) -> list[str]:
        """Format the parts of Σ values · factors; each but the first starts with its sign."""
        parts: list[str] = []
        for value, factor in zip(values.tolist(), factors, strict=True):
            number = "" if factor and abs(value) == 1 else self.format_number(abs(value), digits)
            signs = ("- ", "+ ") if parts else ("-", "")
            parts.append(signs[value > 0] + self.times.join(filter(None, (number, factor))))
        return parts

    def format_summands(
        self, p: Representation, piece: int, output: int, max_terms: int | None, digits: int
    ) -> list[str]:
        """Format the parts of one output's sum."""
        column = p.coefficients[piece, :, output]
        present = np.flatnonzero(column)
        monomials = self.format_monomials(p, piece, present[:max_terms], max(digits, 15))
        parts = self.format_products(column[present[:max_terms]], monomials, digits)
        if len(parts) < len(present):
            parts.append(self.more.format(f"{len(present) - len(parts):,} more terms"))
        if not p.complete:
            parts.append(self.more.format(f"orders above {p.order}"))
        return parts or ["0"]

    def format_interval(self, lower: float, upper: float) -> str:
        return f"[{self.format_number(lower, 17)}, {self.format_number(upper, 17)}]"


PLAIN = Notation(escape_name, "^{}", r"\g<0>", "*", "+ ... ({})", "inf")
LATEX = Notation(
    format_latex_name,
    "^{{{}}}",
    r" \\times 10^{\1\2}",
    r"\,",
    r"+ \cdots \text{{ ({})}}",
    r"\infty",
)


def list_axis_names(p: Representation) -> tuple[str, ...]:
    """Return the names of the coordinates z: those of the inputs, unless they are rotated."""
    if p.rotation is None:
        return p.input_names
    prefix = "z"
    while any(re.fullmatch(prefix + r"\d+", name) for name in p.input_names + p.output_names):
        prefix += "z"
    return tuple(f"{prefix}{i}" for i in range(p.n_inputs))


class _Block(NamedTuple):
    """Equations, as (name, summands), that hold on the box with these intervals, if any."""

    intervals: list[str]
    equations: list[tuple[str, list[str]]]


def _format_blocks(
    p: Representation, notation: Notation, max_terms: int | None, digits: int
) -> Iterator[_Block]:
    """Yield the rotation, each piece that is shown, and the clip."""
    max_terms = None if max_terms is None else as_count(max_terms, "max_terms")
    digits, outputs = as_count(digits, "digits", 1), list(map(notation.name, p.output_names))
    if p.rotation is not None:
        origin = zip(p.input_names, p.rotation.origin, strict=True)
        offsets = np.array([notation.format_offset(*pair, max(digits, 15)) for pair in origin])
        rows = zip(list_axis_names(p), p.rotation.matrix, strict=True)
        format_row = partial(notation.format_products, digits=digits)
        yield _Block(
            [],
            [(notation.name(z), format_row(r[r != 0], offsets[r != 0].tolist())) for z, r in rows],
        )
    bounds = None if p.tree is None else p.get_piece_bounds()
    for k in range(p.n_pieces)[: None if max_terms is None else MAX_SHOWN_PIECES]:
        sides = [] if bounds is None else zip(bounds[0][k], bounds[1][k], strict=True)
        sums = [notation.format_summands(p, k, j, max_terms, digits) for j in range(p.n_outputs)]
        yield _Block(
            list(starmap(notation.format_interval, sides)), list(zip(outputs, sums, strict=True))
        )
    if p.clip is not None:
        limits = starmap(notation.format_interval, p.clip.T.tolist())
        clips = [
            [f"{notation.name('clip')}({y}, {limit})"]
            for y, limit in zip(outputs, limits, strict=True)
        ]
        yield _Block([], list(zip(outputs, clips, strict=True)))


def _list_notes(p: Representation, max_terms: int | None) -> list[str]:
    hidden = 0 if max_terms is None else p.n_pieces - MAX_SHOWN_PIECES
    notes = [f"... ({hidden:,} more pieces)"] if hidden > 0 else []
    if p.union is not None:
        notes.append(f"(only within a union of {len(p.union.lowers):,} boxes)")
    return notes + ["(pieces are blended where they overlap)"] * p.blend


def format_text(p: Representation, max_terms: int | None, digits: int) -> str:
    lines = []
    for intervals, equations in _format_blocks(p, PLAIN, max_terms, digits):
        lines += [f"on {' x '.join(intervals)}:"] if intervals else []
        indent = "  " * bool(intervals)
        lines += [f"{indent}{name} = {' '.join(parts)}" for name, parts in equations]
    return "\n".join(lines + _list_notes(p, max_terms))


def format_latex(
    p: Representation, max_terms: int | None, digits: int, environment: str = "aligned"
) -> str:
    lines = []
    for intervals, equations in _format_blocks(p, LATEX, max_terms, digits):
        lines += [r"&\text{on } " + r" \times ".join(intervals)] if intervals else []
        for name, parts in equations:
            for start in range(0, len(parts), TERMS_PER_LINE):
                lead = r"&\quad " if start else f"{name} &= "
                lines.append(lead + " ".join(parts[start : start + TERMS_PER_LINE]))
    lines += [rf"&\text{{{line}}}" for line in _list_notes(p, max_terms)]
    body = " \\\\\n".join(lines)
    return f"\\begin{{{environment}}}\n{body}\n\\end{{{environment}}}"
