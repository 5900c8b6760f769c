"""A result as text and as JSON, for the commands that make or show one."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from polycast.base.errors import PolycastError, format_list
from polycast.cli.terminal import print_table, print_text

if TYPE_CHECKING:
    from polycast import Model, Piecewise, Polynomial
    from polycast.api.multilinear import MultilinearBase
    from polycast.dynamics import RegionOfAttraction
    from polycast.polynomial.representation import Representation

MAX_OUTPUTS = 24  # printed, unless every term is asked for
MACHINE_KINDS = ("regressor", "classifier")
MULTILINEAR_KINDS = ("multilinear", "sampled_multilinear")
MAX_EXPONENT_CELLS = 10**7  # terms × inputs; past it, JSON lists each term's factors
MAX_MACHINE_TERMS = 200_000  # a larger machine is shown without its polynomial


def describe_result(result: Any, terms: bool = True) -> dict[str, Any]:
    """Return the JSON fields of a result of any kind; without `terms`, no large array."""
    if result.kind == "region_of_attraction":
        return describe_region(result)
    if result.kind in MACHINE_KINDS:
        explicit = _convert_machine(result) if terms else None
        return describe_machine(result) | {
            "polynomial": None if explicit is None else describe_result(explicit)
        }
    common = ("kind", "order", "n_terms", "input_names", "output_names")
    by_kind = {
        "polynomial": ("center", "held", "kinks"),
        "piecewise": ("n_pieces", "error_bound", "observed_error", "stages"),
        "multilinear": ("complete", "at", "baseline", "scale", "background_count"),
        "sampled_multilinear": ("at", "baseline", "scale", "background_count", "held_out"),
    }
    document = {name: getattr(result, name) for name in common + by_kind[result.kind]}
    if result.kind == "piecewise":
        document |= {"lower": result.box.lower, "upper": result.box.upper}
    return document | (_describe_terms(result) if terms else {})


def describe_machine(machine: Any) -> dict[str, Any]:
    """Return the JSON fields of a trained machine."""
    return {
        "kind": machine.kind,
        "reconciliation": machine.reconciliation_,
        "target": machine.target_name_,
        "features": machine.form_.n_inputs,
        "parameters": machine.form_.n_parameters,
        "classes": machine.classes_.tolist() if machine.kind == "classifier" else None,
    }


def describe_region(region: RegionOfAttraction) -> dict[str, Any]:
    """Return the JSON fields of a region of attraction. `lyapunov` is null unless a polynomial."""
    fields = {name: value for name, value in vars(region).items() if name != "box"}
    lyapunov = describe_result(region.lyapunov) if hasattr(region.lyapunov, "kind") else None
    box = {"lower": region.box.lower, "upper": region.box.upper}
    return {"kind": region.kind} | fields | box | {"lyapunov": lyapunov}


def _convert_machine(machine: Any) -> Any:
    """Return a machine's scores as a polynomial, if they are one of moderate size; else None."""
    from polycast.polynomial.terms import count_terms

    form = machine.form_
    if machine.reconciliation_ not in ("linear", "polynomial", "fm", "mvm"):
        return None
    order = machine.degree if machine.reconciliation_ == "polynomial" else form.interaction_order
    return form.to_polynomial() if count_terms(form.n_inputs, order) <= MAX_MACHINE_TERMS else None


def _describe_terms(result: Any) -> dict[str, Any]:
    from polycast.export.listings import describe_stages

    if result.kind == "polynomial":
        return _describe_monomials(result.representation) | {"coefficients": result.coefficients}
    if result.kind in MULTILINEAR_KINDS:
        members, coefficients = result.terms()
        return {"subsets": _remove_padding(members.tolist()), "coefficients": coefficients}
    p = result.representation if result.stages else result.representation.to_dense()
    columns = dict(zip(("lower", "upper"), p.get_piece_bounds(), strict=True))
    columns |= {"error_bound": p.error_bounds, "center": p.centers, "coefficients": p.coefficients}
    pieces = [
        {key: None if values is None else values[k] for key, values in columns.items()}
        for k in range(p.n_pieces)
    ]
    return _describe_monomials(p) | {"pieces": pieces} | (describe_stages(p) if p.stages else {})


def _describe_monomials(p: Representation) -> dict[str, Any]:
    if p.terms.count_terms() * p.n_inputs <= MAX_EXPONENT_CELLS:
        return {"exponents": p.terms.build_exponents(p.n_inputs)}
    return {"factors": _remove_padding(p.terms.list_factors().tolist())}


def _remove_padding(rows: list[list[int]]) -> list[list[int]]:
    return [[i for i in row if i >= 0] for row in rows]


def print_result(result: Any, max_terms: int | None, digits: int = 6) -> None:
    """Print a result of any kind, with `max_terms` terms per output, or with all for None."""
    printers: dict[str, Callable[..., None]] = {
        "polynomial": print_polynomial,
        "piecewise": print_piecewise,
        "region_of_attraction": print_region,
        "multilinear": print_multilinear,
        "sampled_multilinear": print_multilinear,
    }
    printer: Callable[..., None] = printers.get(result.kind, print_machine)
    printer(result, max_terms, digits)


def print_polynomial(p: Polynomial, max_terms: int | None, digits: int = 6) -> None:
    """Print a polynomial with its centre, its fixed inputs and the kinks at its centre."""
    print_text(f"Polynomial of order {p.order}: {_format_sizes(p)}")
    print_text(f"Centre: {_format_assignments(p.input_names, p.center)}")
    if p.held:
        print_text(f"Held: {_format_assignments(p.held, p.held.values())}")
    for kink in p.kinks[:MAX_OUTPUTS]:
        print_text(
            f"On a kink of {kink.operation} (units {format_list(kink.units, 6)}): the polynomial "
            "follows one side only."
        )
    _print_formulas(p, max_terms, digits)


def print_multilinear(b: MultilinearBase, max_terms: int | None, digits: int = 6) -> None:
    title = "Sampled multilinear" if b.representation.is_sampled else "Multilinear"
    extent = "of" if b.complete else "cut at"
    print_text(f"{title} polynomial {extent} order {b.order}: {_format_sizes(b)}")
    print_corners(b)
    _print_formulas(b, max_terms, digits)


def print_corners(b: MultilinearBase) -> None:
    """Print the inputs that a multilinear's 1 and 0 stand for."""
    print_text(f"1 stands for: {_format_assignments(b.input_names, b.at_cells or b.at)}")
    baseline = _format_assignments(b.input_names, b.baseline_cells or b.baseline)
    if b.background_count > 1:
        baseline = f"each of {b.background_count:,} background rows, averaged"
    print_text(f"0 stands for: {baseline}")


def print_piecewise(q: Piecewise, max_terms: int | None, digits: int = 6) -> None:
    """Print the box, the errors, and the polynomial if there is only one."""
    piece_count = _format_count(q.n_pieces, "piece")
    print_text(f"Piecewise polynomial of order {q.order}: {piece_count}, {_format_sizes(q)}\n")
    bounds = zip(q.input_names, q.box.lower.tolist(), q.box.upper.tolist(), strict=True)
    print_table(["input", "lower", "upper"], [map(str, row) for row in bounds])
    print_text()
    unknown = [None] * q.n_outputs
    proved = unknown if q.error_bound is None else map(repr, q.error_bound.tolist())
    observed = unknown if q.observed_error is None else q.observed_error
    rows = zip(q.output_names, proved, observed, strict=True)
    print_table(["output", "proved error", "observed error"], rows, digits=3)
    if q.representation.is_sampled and q.error_bound is None:
        print_text("\nFitted to sample points: nothing is proved, or observed away from them.")
    if q.stages:
        print_text(f"\nIt has {', '.join(q.representation.describe_stages())}.")
    if q.n_pieces == 1:
        _print_formulas(q if q.stages else q.pieces[0].polynomial, max_terms, digits)


def estimate_costs(q: Piecewise, model: Model, precision: str) -> dict[str, Any]:
    """Return the JSON fields that compare the C code of a result with that of its model."""
    try:
        result = q.estimate_cost(precision)
    except PolycastError:  # such code cannot be written: too large, or out of the type's range
        result = None
    return {"precision": precision, "result": result, "model": model.estimate_cost(precision)}


def print_costs(costs: Mapping[str, Any]) -> None:
    """Print `estimate_costs` side by side, and say so if the result loses."""
    result, model = costs["result"], costs["model"]
    if result is None:
        return
    labels = "bytes of data", "operations"
    print_text()
    rows = [(label, f"{a:,}", f"{b:,}") for label, a, b in zip(labels, result, model, strict=True)]
    print_table([f"as {costs['precision']} C", "result", "model"], rows)
    if losses := [
        word for word, a, b in zip(("larger", "slower"), result, model, strict=True) if a > b
    ]:
        print_text(
            f"The result is {' and '.join(losses)} than the model. A larger --tol or a smaller "
            "region would reduce it."
        )


def print_region(region: RegionOfAttraction, max_terms: int | None, digits: int = 6) -> None:
    """Print the claim, the box with the equilibrium, and V if it is a polynomial."""
    print_text(f"Proved: every state of the box with V <= {region.level!r} stays in that region,")
    print_text("and converges to the equilibrium.")
    print_text(f"Observed: the region fills {100 * region.volume_fraction:.3g}% of the box.\n")
    columns = region.box.lower, region.box.upper, region.equilibrium, region.equilibrium_error
    header = ["state", "lower", "upper", "equilibrium", "to within"]
    print_table(header, zip(region.names, *columns, strict=True))
    print_text("\n" + "\n".join(region.assumptions))
    if not region.tight:
        print_text("The search stopped short of --rtol, so a higher level may hold.")
    if hasattr(region.lyapunov, "kind"):
        _print_formulas(region.lyapunov, max_terms, digits)


def print_machine(machine: Any, max_terms: int | None, digits: int = 6) -> None:
    fields = describe_machine(machine)
    print_text("Trained {kind} of kind {reconciliation} for {target}".format(**fields))
    print_text(
        f"{_format_count(fields['features'], 'feature')}: {format_list(machine.form_.input_names)}"
    )
    print_text(_format_count(fields["parameters"], "parameter"))
    if fields["classes"]:
        meaning = "log-odds of the second" if len(fields["classes"]) == 2 else "input to a softmax"
        print_text(f"Classes: {format_list(fields['classes'])}. The score is the {meaning}.")
    if (explicit := _convert_machine(machine)) is not None:
        _print_formulas(explicit, max_terms, digits)


def _print_formulas(result: Any, max_terms: int | None, digits: int) -> None:
    lines = result.to_text(max_terms, digits).split("\n")
    if max_terms is not None and len(lines) > MAX_OUTPUTS:
        lines[MAX_OUTPUTS:] = [f"... ({_format_count(len(lines) - MAX_OUTPUTS, 'more output')})"]
    print_text("\n" + "\n".join(lines))


def _format_sizes(result: Any) -> str:
    counts = {"input": result.n_inputs, "output": result.n_outputs, "term": result.n_terms}
    return ", ".join(_format_count(count, noun) for noun, count in counts.items())


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_assignments(names: Iterable[str], values: Iterable[float | str | None]) -> str:
    texts = ("missing" if v is None else v if isinstance(v, str) else f"{v:.15g}" for v in values)
    return format_list([f"{name} = {text}" for name, text in zip(names, texts, strict=True)])
