"""Find the commands, run one, and turn every expected failure into one message."""

import atexit
import dataclasses
import gc
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Annotated, Any

import typer

from polycast.base.errors import PolycastError
from polycast.cli import commands
from polycast.cli.options import check_output
from polycast.cli.terminal import print_diagnostic, show_progress

EXAMPLES = """
polycast taylor model.onnx --at 0 --order 4 -o model.npz
polycast show model.npz
polycast eval model.npz points.csv
polycast taylor --help
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if arguments is None:
        _prepare_process()
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        try:
            build_app(arguments[:1])(arguments or ["--help"], prog_name="polycast")
        finally:
            sys.stdout.flush()
    except SystemExit as exit_request:
        if exit_request.code == 130:  # how Typer reports Ctrl-C
            print_diagnostic("Interrupted.")
        return int(exit_request.code or 0)
    except KeyboardInterrupt:
        print_diagnostic("Interrupted.")
        return 130
    except PolycastError as error:
        print_diagnostic(f"Error: {error}")
    except MemoryError:
        print_diagnostic(
            "Error: Out of memory. Lower the order, or use fewer inputs or rows at a time."
        )
    except BrokenPipeError:  # the reader, such as `head`, has closed it
        _discard_stdout()
    except OSError as error:
        _discard_stdout()
        print_diagnostic(
            f"Error: Cannot use {error.filename or 'the output'}: {error.strerror or error}."
        )
    return 1


def _prepare_process() -> None:
    # The collector would spend a fifth of a short run scanning the objects that imports create:
    # during the run, and again at its end.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


def list_commands() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]


def build_app(requested: Sequence[str] = ()) -> typer.Typer:
    """Return the application with the `requested` commands, or with all if none exists."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(epilog=_format_epilog(EXAMPLES))(_run_root)
    names = list_commands()
    for name in [name for name in names if name in requested] or names:
        module = import_module(f"{commands.__name__}.{name.replace('-', '_')}")
        summary = inspect.cleandoc(module.command.__doc__).partition("\n\n")[0]
        register = app.command(name, short_help=summary, epilog=_format_epilog(module.EXAMPLES))
        register(_wrap_command(module.command))
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"polycast {version('polycast')}")
        raise typer.Exit


def _run_root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turn a trained model into an explicit polynomial, and know how far to trust it."""


def _format_epilog(examples: str) -> str:
    lines = [f"  {line}" for line in examples.strip().splitlines() if line]
    return "\n".join(["\b", "Examples:", *lines])  # \b: keep these line breaks


def _wrap_command(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` as Typer sees it, with `-o` checked first and progress shown.

    A parameter whose type is a dataclass stands for all the options that are its fields.
    """
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
        else:
            parameters.append(parameter)
    shared = [p for group in groups.values() for p in inspect.signature(group).parameters.values()]
    # A group's argument comes first, and its options after the command's own.
    parameters = [
        *(p for p in shared if p.default is p.empty),
        *parameters,
        *(p for p in shared if p.default is not p.empty),
    ]

    def run_command(**values: Any) -> None:
        if values.get("output") is not None:
            check_output(values["output"], [v for k, v in values.items() if k != "output"])
        instances = {
            name: group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        with show_progress():
            command(**values, **instances)

    run_command.__doc__ = command.__doc__
    run_command.__annotations__ = {p.name: p.annotation for p in parameters}
    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
    )
    return run_command


def _discard_stdout() -> None:
    """Keep Python from failing again, as it exits, on text that standard output did not take."""
    if sys.__stdout__ is not None and sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stdout__.fileno())
