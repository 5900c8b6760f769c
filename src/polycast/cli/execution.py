"""The options that say where a long job runs."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from polycast.base.errors import InputError
from polycast.cli.terminal import print_diagnostic
from polycast.parallel.device import require_cpu


def _check_device(device: str) -> str:
    require_cpu(device)
    return device


Device = Annotated[
    str, Option(metavar="NAME", callback=_check_device, help="Only cpu; taylor also takes cuda.")
]


@dataclass
class ExecutionOptions:
    """Workers and a checkpoint. As a parameter's type, it stands for all these options."""

    workers: Annotated[
        int | None, Option(metavar="N", help="Use this many processes, of one thread each.")
    ] = None
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Use the Dask cluster with this scheduler.")
    ] = None
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Save finished work here, and resume from it.")
    ] = None

    @contextmanager
    def start_executor(self, *outputs: Path | None) -> Iterator[dict[str, Any]]:
        """Yield the keywords `executor` and `checkpoint`, for a command that writes `outputs`."""
        from polycast.base.arrays import as_count

        if self.workers is not None and self.scheduler is not None:
            raise InputError("Give --workers for this machine or --scheduler for Dask, not both.")
        written = {os.path.realpath(path) for path in outputs if path is not None}
        if self.checkpoint is not None and os.path.realpath(self.checkpoint) in written:
            raise InputError(
                f"{self.checkpoint} is also an output. Give --checkpoint another name."
            )
        with ExitStack() as stack:
            executor: Any = None
            if self.workers is not None:
                from polycast.parallel.launch import start_process_pool

                executor = stack.enter_context(
                    start_process_pool(as_count(self.workers, "--workers", 1))
                )
            elif self.scheduler is not None:
                from polycast.parallel.launch import connect_dask_client

                executor = stack.enter_context(connect_dask_client(self.scheduler))
                if not executor.nthreads():
                    print_diagnostic(
                        f"The scheduler at {self.scheduler} has no workers yet. Waiting for one."
                    )
            yield {"executor": executor, "checkpoint": self.checkpoint}
