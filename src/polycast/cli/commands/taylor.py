"""The command `polycast taylor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from polycast.base import progress
from polycast.base.errors import InputError
from polycast.cli.describe import describe_result, print_polynomial
from polycast.cli.execution import ExecutionOptions
from polycast.cli.options import Json, ModelOptions, Output, Wrt, check_output, make_vector_option
from polycast.cli.output import write_json
from polycast.cli.terminal import print_table, print_text

if TYPE_CHECKING:
    from polycast.expansion.validity import Validity

EXAMPLES = """
polycast taylor model.onnx --at 0 --order 4 -o model.npz
polycast taylor model.onnx --at -0.1,2 --order 3 --json
polycast taylor model.onnx --at state.csv --order 6 --wrt 0,2
polycast taylor model.onnx --at centres.csv --order 2 -o 'near-{}.npz'
"""


def command(
    source: ModelOptions,
    work: ExecutionOptions,
    at: Annotated[str, make_vector_option("--at", "The centre")],
    order: Annotated[int, Option(metavar="N", help="The highest degree.")],
    wrt: Wrt = None,
    output: Output = None,
    radii: Annotated[bool, Option(help="Search for how far the error stays small.")] = True,
    json: Json = False,
    device: Annotated[str, Option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Expand a model into its exact Taylor polynomial at a point.

    Also prints how far from the centre the observed error stays under 1e-6, 1e-3 and 1e-1.
    A file of several centres gives one polynomial each; {} in -o becomes the row number, from 0.
    """
    from polycast.api.expansions import Expansions
    from polycast.api.taylor import taylor
    from polycast.base.arrays import as_count
    from polycast.cli.values import read_indices, read_vectors
    from polycast.expansion.validity import observed_validity

    as_count(order, "--order")
    model = source.load()
    centers = read_vectors(at, model.input_names, "--at")
    variables = read_indices(wrt, model.input_names, "--wrt")
    paths = _list_output_paths(output, len(centers))
    for numbered in filter(None, paths):
        check_output(numbered, [at, *vars(source).values()])

    with work.start_executor(*paths) as execution:
        polynomials = taylor(
            model, at=centers, order=order, wrt=variables, device=device, **execution
        )
    assert isinstance(polynomials, Expansions)  # centers has two axes
    documents = []
    for row, (p, path) in enumerate(zip(polynomials, paths, strict=True)):
        progress.report_progress("Checking the error" if radii else "Saving", row / len(paths))
        validity = observed_validity(model, p) if radii else None
        if path is not None:
            p.save(path)
        if json:
            documents.append(
                describe_result(p, terms=path is None) | {"observed": validity, "file": path}
            )
            continue
        if len(paths) > 1:
            print_text("\n" * (row > 0) + f"Row {row}")
        print_polynomial(p, max_terms=12 if path is None else 6)
        if validity is not None:
            _print_validity(validity)
        if path is not None:
            print_text(f"\nSaved {path}")
    if json:
        write_json(documents[0] if len(documents) == 1 else {"polynomials": documents})


def _list_output_paths(output: Path | None, count: int) -> list[Path | None]:
    if output is None:
        return [None] * count
    if count > 1 and "{}" not in output.name:
        raise InputError(
            f"--at gives {count:,} centres, and a file holds one polynomial. Put {{}} in the name "
            f"for the row number, as in -o '{output.stem}-{{}}.npz', or give one centre."
        )
    return [output.with_name(output.name.replace("{}", str(row))) for row in range(count)]


def _print_validity(validity: Validity) -> None:
    def format_radius(radius: float) -> str:
        if radius == validity.searched:
            return f"{radius:g} (as far as was searched)"
        return f"{radius:g}" if radius else "0 (it fails next to the centre)"

    print_text("\nThis polynomial is local. Observed by sampling, not proved:")
    rows = zip(validity.tolerances, map(format_radius, validity.radii), strict=True)
    print_table(
        ["  error under", "with every input this near the centre"],
        [(f"  {tolerance:.0e}".replace("e-0", "e-"), text) for tolerance, text in rows],
    )
