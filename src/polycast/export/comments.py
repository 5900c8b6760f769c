"""What exported code says about itself. The lines are safe inside a comment in any language."""

import re
import textwrap
from decimal import ROUND_CEILING, Context, Decimal

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.polynomial.box import Box
from polycast.polynomial.proof import LoopClaim
from polycast.polynomial.representation import Representation

LINE_WIDTH = 96
MAX_NAME_LENGTH = 200


def escape_name(name: str) -> str:
    """Return a user's name, with each character that could end a comment or a cell spelled out."""
    return _spell_out(r"[^\w .:()\[\]+-]", name)


def escape_text(text: str) -> str:
    """As `escape_name`, but keep punctuation and operators that cannot end a comment."""
    return _spell_out(r"[^\w .,;:'()\[\]<>=|&^*/+-]|(?<=[*/])/|(?<=/)\*", text)


def _spell_out(pattern: str, text: str) -> str:
    return re.sub(pattern, lambda match: f"<U+{ord(match[0]):04X}>", text, flags=re.ASCII)


def validate_identifier(name: str) -> str:
    """Return `name` if it can name a function."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII)):
        raise InputError(
            f"name={name!r} cannot be a function's name. Use a letter, then up to 62 letters, "
            "digits and underscores."
        )
    return name


def format_bound(bound: float) -> str:
    """Return three digits, rounded up, so that the printed bound holds too."""
    return f"{float(Context(3, ROUND_CEILING).create_decimal(Decimal(float(bound)))):.2e}"


def format_title(p: Representation) -> str:
    kind = "A multilinear polynomial" if p.terms.multilinear else "A polynomial"
    pieces = f" on each of {p.n_pieces:,} pieces" if p.n_pieces > 1 else ""
    return f"{kind} of order {p.order}{pieces}, written by polycast."


def wrap_text(text: str, prefix: str = "") -> list[str]:
    """Return a paragraph as lines. Later lines are indented past `prefix`."""
    indent = " " * len(prefix)
    return textwrap.wrap(text, LINE_WIDTH, initial_indent=prefix, subsequent_indent=indent)


def describe_ports(p: Representation, template: str = "{}[{}]", first: int = 0) -> list[str]:
    """List the inputs and outputs. `template` formats an array's name and an index from `first`."""
    lines = []
    for i, name in enumerate(p.input_names):
        if p.corners is not None:
            description = f"0 stands for {p.corners[0, i]}, and 1 for {p.corners[1, i]}"
        elif p.box is not None:
            description = f"in [{p.box.lower[i]}, {p.box.upper[i]}]"
        else:
            description = f"expanded about {p.centers[0, i]}"
        lines.append(f"  {template.format('x', i + first)}  {_format_name(name)}: {description}")
    for j, name in enumerate(p.output_names, first):
        lines.append(f"  {template.format('y', j)}  {_format_name(name)}")
    lines += [f"  held: {_format_name(name)} = {value}" for name, value in p.fixed_inputs.items()]
    if p.union is not None:
        lines.append(f"The region is a union of {len(p.union.lowers):,} boxes within those ranges.")
    return lines


def list_bounds(bounds: Floats, template: str = "{}[{}]", first: int = 0) -> list[str]:
    return [f"  {template.format('y', j)}  {format_bound(b)}" for j, b in enumerate(bounds, first)]


def describe_observed_error(p: Representation) -> list[str]:
    """Return the sampled distance from the model, or say that nothing is known of it."""
    if p.observed_error is None:
        return ["No bound on the distance to a model is recorded."] * (p.error_bounds is None)
    values = ", ".join(f"{error:.3g}" for error in p.observed_error)
    if p.is_sampled:
        values += " at the sample points; elsewhere in the ranges above it can be far larger"
    return wrap_text(f"Observed, not proved: the largest distance from the model is {values}.")


def describe_proof(p: Representation, first: int = 0) -> list[str]:
    """Say which model the result is about, what else is proved, and what the proof assumes."""
    proof, lines = p.proof, []
    assumptions = [] if proof is None else list(proof.assumptions)
    if proof is not None:
        name = _format_name(proof.model_name) or "unnamed"
        lines += [f"Model: {name}", f"  SHA-256 of its graph: {escape_name(proof.model_digest)}"]
        for i, j, sign in proof.monotone:
            trend = "decreases" if sign > 0 else "increases"
            claim = f"output {j + first} never {trend} as input {i + first} grows"
            scope = " for the int32 code only" if proof.precision == "int32" else ""
            lines.append(f"Proved{scope}: {claim}.")
        if proof.loop is not None:
            lines += ["", *describe_loop(proof.loop)]
            assumptions += proof.loop.assumptions
    elif p.error_bounds is not None:
        lines.append("Model: not recorded in this result.")
    if p.error_bounds is not None:
        assumptions.insert(
            0,
            "model(x) is the exact function that the model's weights define. A runtime that "
            "evaluates the model, in float32 above all, has rounding of its own, and can differ "
            "from this code by more than the bound.",
        )
    if assumptions:
        lines += ["", "Assumptions:"]
        lines += [line for text in assumptions for line in wrap_text(escape_text(text), "  - ")]
    return lines


def describe_loop(loop: LoopClaim) -> list[str]:
    """State the closed-loop claim."""
    period = "none; the controller acts continuously" if loop.period is None else loop.period
    fields = {
        "plant": f"{'dx/dt' if loop.continuous else 'a step map'}, with the SHA-256",
        "": escape_name(loop.plant_digest),
        "period": str(period),
        "horizon": str(loop.time),
        "initial box": _format_box(loop.initial_box),
        "disturbance": "none" if loop.disturbance is None else _format_box(loop.disturbance),
        "control error": ", ".join(f"{error:.6g}" for error in loop.control_error)
        + " is allowed, and this code is within it",
    }
    lines = ["Proved: from every initial state, the loop with this controller stays in the region"]
    lines.append("and meets the requirements up to the horizon.")
    for label, text in [*fields.items(), *(("requirement", r) for r in loop.requirements)]:
        lines += wrap_text(escape_text(text), f"  {label + ':' * bool(label):15}")
    return lines


def describe_result(p: Representation, template: str = "{}[{}]", first: int = 0) -> list[str]:
    """Return the whole comment for code that computes in float64."""
    lines = [format_title(p), "", *describe_ports(p, template, first), ""]
    if p.error_bound is not None:
        lines.append("Proved bound on |y - model(x)| in the region, in float64:")
        lines += list_bounds(p.error_bound, template, first)
    proof_lines = describe_proof(p, first)
    return [*lines, *describe_observed_error(p), *[""] * bool(proof_lines), *proof_lines]


def _format_name(name: str) -> str:
    return escape_name(name)[:MAX_NAME_LENGTH]


def _format_box(box: Box) -> str:
    return " x ".join(map(str, np.c_[box.lower, box.upper].tolist()))
