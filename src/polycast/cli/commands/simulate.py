"""polycast simulate"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from polycast.base.errors import InputError
from polycast.cli.options import (
    Extrapolate,
    Json,
    ModelOptions,
    Output,
    check_output,
    make_vector_option,
)
from polycast.cli.output import write_csv, write_json
from polycast.cli.terminal import print_text

if TYPE_CHECKING:
    from polycast.dynamics import Trajectory

EXAMPLES = """
polycast simulate step.npz --from 1,0 --steps 100 -c "x0^2 + x1^2 = 1" -o states.csv
polycast simulate plant.onnx --from starts.csv --controls torques.csv --plot states.png
polycast simulate plant.npz --from 0.5,0 --steps 100 --controller controller.onnx
"""


def command(
    source: ModelOptions,
    start: Annotated[str, make_vector_option("--from", "The first state, or one per row")],
    steps: Annotated[
        int | None, Option(metavar="N", help="How many steps; by default, one per row of controls.")
    ] = None,
    constraint: Annotated[
        list[str] | None,
        Option("--constraint", "-c", metavar="TEXT", help='Such as "x0^2 <= 1". Repeatable.'),
    ] = None,
    conserve: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A formula that keeps its initial value. Repeatable."),
    ] = None,
    weights: Annotated[
        str | None, make_vector_option("--weights", "The cost of moving each state")
    ] = None,
    controls: Annotated[
        str | None, make_vector_option("--controls", "Held, or one row per step")
    ] = None,
    controller: Annotated[
        Path | None, Option(metavar="FILE", help="A model or saved result that gives the controls.")
    ] = None,
    hidden: Annotated[
        str | None, make_vector_option("--hidden", "The first recurrent state")
    ] = None,
    driven: Annotated[
        bool, Option("--driven", help="Feed back only the recurrent state; all else is a control.")
    ] = False,
    order: Annotated[
        int | None, Option(metavar="N", help="Step with the model's Taylor polynomial.")
    ] = None,
    reexpand: Annotated[
        float | None, Option(metavar="R", help="Expand again once an input has moved this far.")
    ] = None,
    extrapolate: Extrapolate = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the states to a .png, .svg or .pdf file.")
    ] = None,
    output: Output = None,
    json: Json = False,
) -> None:
    """Roll a step forward under constraints, to CSV. MODEL may also be a saved .npz result."""
    from polycast.cli.values import read_vector, read_vectors
    from polycast.dynamics import rollout
    from polycast.dynamics.systems import get_state_names, load_system
    from polycast.report.figure_files import get_plot_format

    if plot is not None:
        get_plot_format(plot)
        check_output(plot, [*vars(source).values(), start, weights, controls, controller, hidden])
        if output is not None and plot.resolve() == output.resolve():
            raise InputError("--plot and -o name the same file. Give each its own.")
    if controls is not None and controller is not None:
        raise InputError("Give --controls or --controller, not both.")
    system = load_system(_load_source(source.model, source.get_keywords()))
    n_hidden = getattr(system, "n_states", 0)
    hidden_names = system.input_names[:n_hidden]
    if (hidden is not None or driven) and not n_hidden:
        raise InputError("--hidden and --driven are for a recurrent model. Load one with --step.")
    control_names = system.input_names[n_hidden if driven else system.n_outputs :]
    if bool(control_names) != (controls is not None or controller is not None):
        raise InputError(
            f"The step has {system.n_inputs} inputs and {system.n_outputs} outputs, so it takes "
            f"{len(control_names)} controls. Give --controls or --controller if, and only if, it "
            "takes some."
        )
    names = get_state_names(system, n_hidden, len(control_names))[0]
    applied = None if controller is None else _load_source(controller, {})
    if controls is not None:
        applied = read_vectors(controls, control_names, "--controls")
    starts = read_vectors(start, names, "--from")
    result = rollout(
        system,
        starts[0] if len(starts) == 1 else starts,
        steps,
        controls=applied,
        equalities=constraint,
        conserve=conserve,
        weights=None if weights is None else read_vector(weights, names, "--weights"),
        hidden=None if hidden is None else read_vector(hidden, hidden_names, "--hidden"),
        order=order,
        reexpand=reexpand,
        extrapolate=extrapolate,
    )
    if output is not None or not json:
        _write_states(result, bool(constraint or conserve), output)
    if plot is not None:
        result.plot(plot)
    if json:
        write_json(vars(result))
    elif output is not None:
        print_text(f"Wrote {output}: {result!r}")


def _load_source(path: Path, keywords: dict[str, Any]) -> Any:
    from polycast.api.load import load
    from polycast.importers import load_model

    if path.suffix.lower() != ".npz":
        return load_model(path, **keywords)
    if keywords:
        raise InputError(f"{path} is a saved result, so leave out the options for reading a model.")
    return load(path)


def _write_states(result: Trajectory, constrained: bool, path: Path | None) -> None:
    import numpy as np

    from polycast.dynamics import Status

    counters = np.indices(result.residuals.shape).reshape(result.residuals.ndim, -1).T
    state_names = {name.casefold() for name in result.names}

    def make_unique(name: str) -> str:  # a state may have the name of one of these columns
        return make_unique(name + "_") if name in state_names else name

    header = [*map(make_unique, ("start", "step")[-result.residuals.ndim :]), *result.names]
    columns: list[Any] = [counters, result.states.reshape(len(counters), -1)]
    if constrained:
        words = np.array([status.name.lower() for status in Status], dtype=object)
        header += [make_unique("residual"), make_unique("status")]
        columns += [result.residuals.ravel(), words[result.status.ravel()]]
    write_csv(header, *columns, path=path)
