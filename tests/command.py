"""Run the polycast command inside the test's process."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from polycast.base.progress import COMPILING_MESSAGE
from polycast.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str  # without the notice that kernels are compiling

    @property
    def json(self):
        def refuse(constant):
            raise ValueError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


def try_command(*arguments, stdin=b""):
    """Run a command. An exception that would have been a traceback reaches the test."""
    source, out, err = (io.TextIOWrapper(io.BytesIO(b), "utf-8") for b in (stdin, b"", b""))
    with redirect_stdout(out), redirect_stderr(err), mock.patch.object(sys, "stdin", source):
        status = main([str(argument) for argument in arguments])
    out.seek(0)
    err.seek(0)
    return Outcome(status, out.read(), err.read().replace(f"{COMPILING_MESSAGE}...\n", ""))


def run_command(*arguments, stdin=b""):
    """Run a command that must succeed."""
    outcome = try_command(*arguments, stdin=stdin)
    assert outcome.status == 0, outcome.err
    return outcome


def get_error_message(*arguments, stdin=b""):
    """The message of a command that must fail and print no result."""
    outcome = try_command(*arguments, stdin=stdin)
    assert outcome.status != 0 and outcome.out == "", outcome
    assert outcome.err.count("Error: ") == 1, outcome.err
    return outcome.err
