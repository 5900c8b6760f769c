"""polycast fit"""

from typing import Annotated

from typer import Option

from polycast.base.errors import InputError
from polycast.cli.describe import describe_result, print_polynomial
from polycast.cli.options import Ignore, Json, Output, TableFile
from polycast.cli.output import write_json
from polycast.cli.terminal import print_table, print_text

EXAMPLES = """
polycast fit data.csv --order 3 -o fit.npz
polycast fit data.csv --order auto --ignore id
polycast fit data.csv --order 5 --target lift --target drag --ridge 1e-3 --json
"""


def command(
    table: TableFile,
    order: Annotated[
        str,
        Option(
            metavar="N|auto",
            help="The highest degree, or auto to choose the terms by cross-validation.",
        ),
    ],
    target: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A column to predict; by default the last. Repeatable."),
    ] = None,
    ignore: Ignore = None,
    ridge: Annotated[float, Option(metavar="X", help="The penalty on large coefficients.")] = 0.0,
    holdout: Annotated[
        float,
        Option(metavar="FRACTION", help="The fraction of rows on which to measure the error."),
    ] = 0.2,
    seed: Annotated[int, Option(metavar="N", help="Chooses those rows.")] = 0,
    output: Output = None,
    json: Json = False,
) -> None:
    """Fit a polynomial to a table by least squares.

    The error is observed on held-out rows, not proved. The polynomial is then fitted to all rows.
    """
    from polycast.api.fit import fit
    from polycast.files.table import read_table

    if order != "auto" and not order.isdecimal():
        raise InputError(f"--order must be a whole number or auto; got {order!r}.")
    data = read_table(table)
    inputs, outputs = data.split_columns(target, ignore.split(",") if ignore else ())
    p = fit(
        data.read_numbers(inputs),
        data.read_numbers(outputs),
        "auto" if order == "auto" else int(order),
        ridge=ridge,
        holdout=holdout,
        seed=seed,
        input_names=data.header and [data.names[i] for i in inputs],
        output_names=data.header and [data.names[i] for i in outputs],
    )
    if output is not None:
        p.save(output)
    if json:
        observed = {"held_out": p.held_out, "training": p.training}
        write_json(
            describe_result(p, terms=output is None) | {"observed": observed, "file": output}
        )
        return
    print_polynomial(p, max_terms=12 if output is None else 6)
    print_text("\nErrors observed on the data, not proved:")
    rows = [
        (name, f"{errors.rows:,} {kind}", errors.rms[j], errors.worst[j], errors.r2[j])
        for j, name in enumerate(p.output_names)
        for kind, errors in (("held out", p.held_out), ("fitted", p.training))
        if errors is not None
    ]
    print_table(["output", "rows", "root mean square", "worst", "R2"], rows, digits=3)
    if output is not None:
        print_text(f"\nSaved {output}")
