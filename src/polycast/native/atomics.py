"""Counters that kernels on several threads share. Each takes a pointer to an int64."""

import os
from typing import Any

from numba import types
from numba.extending import intrinsic

from polycast.native.jit import subroutine

yield_thread = types.ExternalFunction(
    "SwitchToThread" if os.name == "nt" else "sched_yield", types.int32()
)


def _make_atomic_update(operation: str) -> Any:
    @intrinsic
    def update(typing: Any, counter: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, *args, "acq_rel")

        return types.int64(counter, types.int64), emit

    return update


# Each changes the counter by a value, and returns what it held.
atomic_add, atomic_exchange, atomic_max = map(_make_atomic_update, ("add", "xchg", "max"))


@intrinsic
def atomic_load(typing: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", 8)

    return types.int64(counter), emit


@subroutine(_nrt=False)
def wait_for_counter(counter: Any, target: int) -> None:
    """Spin until the counter reaches `target`; if that takes long, let other threads run."""
    spins = 0
    while atomic_load(counter) < target:
        spins += 1
        if spins > 20_000:
            yield_thread()
