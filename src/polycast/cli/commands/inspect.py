"""polycast inspect"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from polycast.base.errors import TooLargeError, UnsupportedError, format_list
from polycast.cli.options import Json, ModelOptions, Wrt
from polycast.cli.output import write_json
from polycast.cli.terminal import print_table, print_text

if TYPE_CHECKING:
    from polycast.graph.model import Model

EXAMPLES = """
polycast inspect model.onnx
polycast inspect image.onnx --wrt 100,101,128,129
polycast inspect gru.onnx --shape 1,30,34 --json
"""

ORDERS = (1, 2, 3, 4, 5, 6, 8, 10)


def command(source: ModelOptions, wrt: Wrt = None, json: Json = False) -> None:
    """Show a model's inputs, outputs, layers and smoothness, and the size of the job by order.

    If the model cannot be loaded as it is, shows what the file declares and the cause.
    """
    from polycast.importers.assemble import assemble_model
    from polycast.importers.load import read_spec
    from polycast.importers.spec import OpenShapeError

    keywords = source.get_keywords()
    options = {key: keywords.pop(key, None) for key in ("activation", "observation_statistics")}
    spec = read_spec(source.model, keywords.get("example"), **options)
    summary: dict[str, Any] = {
        "inputs": [{"name": s.name, "shape": s.shape} for s in spec.inputs],
        "outputs": [{"name": name, "shape": None} for name in spec.outputs],
        "layers": spec.layers,
        "unsupported": None,
    }
    try:
        model = assemble_model(partial(read_spec, source.model, **options), **keywords)
    except (UnsupportedError, OpenShapeError) as error:
        summary["unsupported"] = str(error)
    else:
        summary |= _describe_model(model, wrt)
    if json:
        write_json(summary)
    else:
        _print_summary(summary)


def _describe_model(model: Model, wrt: str | None) -> dict[str, Any]:
    from polycast.cli.values import read_indices
    from polycast.graph.summary import summarize_graph

    selected_inputs = read_indices(wrt, model.input_names, "--wrt")
    n_variables = model.n_inputs if selected_inputs is None else len(selected_inputs)
    return {
        "inputs": [port._asdict() for port in model.inputs],
        "outputs": [port._asdict() for port in model.outputs],
        "input_names": model.input_names,
        "output_names": model.output_names,
        "digest": model.digest,
        "n_states": model.n_states,
        **summarize_graph(model.graph)._asdict(),
        "n_variables": n_variables,
        "jobs": _estimate_jobs(model, n_variables),
    }


def _estimate_jobs(model: Model, n_variables: int) -> list[dict[str, Any]]:
    """Return the size of the Taylor expansion by order, up to the first order past the limits."""
    from polycast.expansion.limits import select_strategy
    from polycast.polynomial.terms import count_terms

    jobs: list[dict[str, Any]] = []
    for order in ORDERS:
        terms = count_terms(n_variables, order)
        jobs.append({"order": order, "terms": terms, "result_bytes": 8.0 * terms * model.n_outputs})
        try:
            strategy = select_strategy(model.graph, n_variables, order)
        except TooLargeError:
            jobs[-1] |= {"working_bytes": None, "multiply_adds": None}
            break
        jobs[-1] |= {
            "working_bytes": int(8 * strategy.cost.floats),
            "multiply_adds": int(strategy.cost.multiply_adds),
        }
    return jobs


def _print_summary(summary: Mapping[str, Any]) -> None:
    from polycast.importers.spec import format_shape

    for direction in ("input", "output"):
        ports = [
            port["name"] + ("" if port["shape"] is None else f" {format_shape(port['shape'])}")
            for port in summary[f"{direction}s"]
        ]
        print_text(f"{direction.title() + 's:':13}{format_list(ports)}")
        if names := summary.get(f"{direction}_names"):
            print_text(f"{'':13}{len(names):,} in all: {format_list(names, 8)}")
    if summary["layers"]:
        print_text(f"Layers:      {_format_counts(summary['layers'])}")
    if summary["unsupported"]:
        print_text(f"Unsupported: {summary['unsupported']}")
        return
    print_text(f"Values:      {_format_counts(summary['operations'])}")
    print_text(f"Weights:     {summary['n_weights']:,} in matrices")
    print_text(f"Smoothness:  {summary['smoothness']}")
    if summary["kinks"]:
        kinks = format_list(summary["kinks"])
        print_text(f"{'':13}a Taylor polynomial holds only up to the next kink of: {kinks}")
    if summary["singularities"]:
        print_text(f"{'':13}singular at some arguments: {format_list(summary['singularities'])}")
    print_text("Unsupported: nothing")
    print_text(f"Digest:      {summary['digest']}")
    print_text(f"\nTaylor expansion in {summary['n_variables']:,} inputs (estimates):")
    print_table(
        ["  order", "terms", "result", "memory", "multiply-adds"],
        map(_format_job_row, summary["jobs"]),
    )


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _format_job_row(job: Mapping[str, Any]) -> list[str]:
    from rich.filesize import decimal

    cells = [f"  {job['order']}", f"{job['terms']:,}", decimal(int(job["result_bytes"]))]
    if job["working_bytes"] is None:
        return [*cells, "past the limits", "choose fewer inputs with --wrt"]
    return [*cells, decimal(job["working_bytes"]), f"{job['multiply_adds']:,}"]
