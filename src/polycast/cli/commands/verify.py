"""polycast verify"""

import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from polycast.base.errors import InputError, PolycastError
from polycast.cli.execution import ExecutionOptions
from polycast.cli.options import BoxOptions, Json, ModelOptions
from polycast.cli.output import write_csv, write_json
from polycast.cli.terminal import print_diagnostic, print_table, print_text
from polycast.files.access import atomic_write

if TYPE_CHECKING:
    from polycast.files.instances import Instance
    from polycast.graph.model import Model
    from polycast.regions.budget import BudgetError
    from polycast.regions.verify import Verification

EXAMPLES = """
polycast verify model.onnx --lower -1 --upper 1 --require "y0 <= 3.99"
polycast verify model.onnx property.vnnlib --time-limit 600 -o result.txt
polycast verify instances.csv --results results
"""

VIOLATED_EXIT_STATUS = 3
DEFAULT_TIME_LIMIT = 60.0


def command(
    source: ModelOptions,
    region: BoxOptions,
    work: ExecutionOptions,
    path: Annotated[Path | None, Argument(metavar="[PROPERTY]", help="A .vnnlib file.")] = None,
    requirements: Annotated[
        list[str] | None,
        Option(
            "--require", "--requirements", metavar="TEXT", help='Such as "y0 <= 3.99". Repeatable.'
        ),
    ] = None,
    assumptions: Annotated[
        list[str] | None,
        Option("--assume", metavar="TEXT", help='Such as "x0 <= x1". Repeatable.'),
    ] = None,
    time_limit: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help="Give up after this long: by default 60, or an instance's timeout.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write the verdict here, as VNN-COMP does."),
    ] = None,
    results: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="For instances.csv: write each verdict to a file here."),
    ] = None,
    json: Json = False,
) -> None:
    """Prove a property of a model, or find an input that violates it.

    Give a box and --require, or a VNN-LIB file, whose assertions describe what must not happen. The
    exit status is 0 if the property holds (unsat), 3 if it is violated (sat), and 1 if undecided.

    In place of MODEL, give an instances.csv to run each of its rows. The exit status is then 0 if
    all are decided, and none contradicts a column named expected.
    """
    has_text = bool(requirements or assumptions or region.is_provided)
    if source.model.suffix.lower() in (".csv", ".tsv"):
        if path or output or has_text or work.checkpoint:
            raise InputError(
                f"{source.model} names the models and properties. Give no PROPERTY, box, --require "
                "or --checkpoint with it, and use --results in place of -o."
            )
        _run_instances(source, work, time_limit, results, json)
        return
    if results is not None:
        raise InputError("--results goes with an instances.csv. For one property, use -o.")
    if has_text if path else not requirements:
        raise InputError(
            "Give either a PROPERTY file, or --require with a box (--lower and --upper)."
        )
    from polycast.regions.budget import BudgetError
    from polycast.regions.verify import verify

    model = source.load()
    try:
        with work.start_executor(output) as keywords:
            result = verify(
                model, path or region.load(model.input_names), requirements or None,
                assumptions=assumptions or (),
                time_limit=DEFAULT_TIME_LIMIT if time_limit is None else time_limit, **keywords,
            )  # fmt: skip
    except BudgetError as error:
        _write_text(output, _format_result(error))
        if json:
            write_json({"holds": None, **error.result._asdict()})
        raise
    _write_text(output, _format_result(result))
    _print_result(model, result, json)
    if not result:
        raise Exit(VIOLATED_EXIT_STATUS)


def _print_result(model: Model, result: Verification, json: bool) -> None:
    if json:
        names = {"input_names": model.input_names, "output_names": model.output_names}
        write_json(names | vars(result))
    elif result.counterexample is None or result.outputs is None:
        print_text("The property holds (unsat): it is proved that no input gives unsafe outputs.")
    else:
        print_text("The property is violated (sat): this input is proved to give unsafe outputs.")
        for title, labels, values in (
            ("input", model.input_names, result.counterexample),
            ("output", model.output_names, result.outputs),
        ):
            print_text()
            print_table([title, "value"], zip(labels, map(repr, values.tolist()), strict=True))


def _format_result(result: Verification | BudgetError) -> str:
    from polycast.files.instances import format_result

    if isinstance(result, Exception):
        return format_result("timeout" if result.result.is_timeout else "unknown")
    if result.counterexample is None or result.outputs is None:
        return format_result("unsat")
    return format_result("sat", result.counterexample.tolist(), result.outputs.tolist())


def _write_text(path: Path | None, text: str) -> None:
    if path is not None:
        with atomic_write(path) as stream:
            stream.write(text.encode())


def _run_instances(
    source: ModelOptions,
    work: ExecutionOptions,
    time_limit: float | None,
    directory: Path | None,
    json: bool,
) -> None:
    from polycast.files.instances import read_instances

    instances, rows, failure_count = read_instances(source.model), list[dict[str, Any]](), 0
    if directory is not None:
        directory.mkdir(parents=True, exist_ok=True)
    with work.start_executor() as keywords:
        for number, instance in enumerate(instances, 1):
            start_time, label = time.monotonic(), f"{instance.model.name} {instance.property.name}"
            limit = time_limit if time_limit is not None else instance.timeout or DEFAULT_TIME_LIMIT
            text = _run_instance(source, instance, {"time_limit": limit, **keywords})
            seconds, verdict = time.monotonic() - start_time, text.partition("\n")[0]
            if verdict in ("sat", "unsat") and instance.expected not in (None, verdict):
                print_diagnostic(f"{label} is {verdict}, but {instance.expected} was expected.")
            failure_count += verdict not in (
                {instance.expected} if instance.expected else {"sat", "unsat"}
            )
            rows.append({
                "model": str(instance.model), "property": str(instance.property),
                "result": verdict, "seconds": round(seconds, 4), "text": text,
            })  # fmt: skip
            if directory is not None:
                _write_text(directory / f"{number:0{len(str(len(instances)))}}.txt", text)
            if not json:
                print_text(f"; {label}, {seconds:.2f} s\n{verdict if directory else text.rstrip()}")
    if directory is not None:
        header = "model", "property", "result", "seconds"
        write_csv(
            header, *([row[key] for row in rows] for key in header), path=directory / "results.csv"
        )
    if json:
        write_json({"instances": rows})
    if failure_count:
        raise PolycastError(
            f"{failure_count:,} of {len(rows):,} instances are undecided, failed, or contradict "
            "the expected verdict. For a timeout, raise --time-limit."
        )


def _run_instance(source: ModelOptions, instance: Instance, keywords: dict[str, Any]) -> str:
    """Return the instance's result as text. An error in one instance does not stop the others."""
    from polycast.regions.budget import BudgetError
    from polycast.regions.verify import verify

    try:
        model = replace(source, model=instance.model).load()
        return _format_result(verify(model, instance.property, **keywords))
    except BudgetError as error:
        return _format_result(error)
    except PolycastError as error:
        print_diagnostic(f"{instance.model.name} {instance.property.name}: {error}")
        return "error\n"
