"""Expanding at many centres on a CUDA device, in batches that fit its memory."""

from functools import cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from polycast.base import progress
from polycast.base.arrays import Floats, Indices
from polycast.base.errors import PolycastError, TooLargeError
from polycast.expansion.cancellation import detect_cancellation
from polycast.expansion.cuda.device import Device, get_device
from polycast.expansion.cuda.program import DeviceProgram
from polycast.expansion.multiprecision import MultiprecisionExpansion
from polycast.expansion.plan import Plan
from polycast.expansion.strategies import list_strategies
from polycast.graph.functions import get_function
from polycast.graph.maps import Dense
from polycast.graph.nodes import Elementwise, Graph, Input, Linear, Node

MEMORY_FRACTION = 0.8  # of the free device memory
MAX_BATCH_BYTES = 2**33  # a larger batch is no faster
SELF_CHECK_TOLERANCE = 1e-12

_programs: WeakKeyDictionary[Plan, dict[Device, DeviceProgram]] = WeakKeyDictionary()


def expand_on_device(
    plan: Plan, centers: Floats | Tensor, device_name: str
) -> tuple[Floats | Tensor, Indices]:
    """Return what `Plan.expand` does. The coefficients stay on the device if `centers` is there."""
    device = get_device(device_name)
    with device.activate(), torch.no_grad():
        check_device(device)
        programs = _programs.setdefault(plan, {})
        if device not in programs:
            programs[device] = DeviceProgram(plan.schedule, device)
        try:
            if isinstance(centers, Tensor):
                return _expand_batches(plan, programs[device], centers.to(device.location))
            result, kinks = _expand_batches(plan, programs[device], torch.from_numpy(centers))
            return result.numpy(), kinks
        except torch.OutOfMemoryError as error:
            raise TooLargeError(
                f"device={device_name!r} ran out of memory for {len(centers):,} centres with "
                f"{plan.shape[0]:,} terms each. Free its memory, expand fewer centres in one call, "
                "or lower the order."
            ) from error


@cache
def check_device(device: Device) -> None:
    """Expand a small network with every kernel, and raise unless it agrees with the CPU."""
    rng, order = np.random.default_rng(0), 4
    nodes: list[Node] = [Input(2)]
    for _ in range(2):
        weights = Dense(rng.normal(size=(nodes[-1].size, 3)))
        nodes.append(Linear(3, ((len(nodes) - 1, weights),), rng.normal(size=3)))
        nodes.append(Elementwise(3, len(nodes) - 1, get_function("tanh")))
    graph, center = Graph(tuple(nodes)), rng.normal(size=(1, 2))
    plan = Plan(graph, list_strategies(graph.nodes, 2, order)[0], 2, (0, 1))
    actual = (
        DeviceProgram(plan.schedule, device).run(device.upload_array(center))[0][0].cpu().numpy()
    )
    reference = MultiprecisionExpansion(2, order, precision=80)
    inputs = reference.convert_floats(np.vstack([center, np.eye(2)]))
    expected = reference.expand_graph(graph.nodes, inputs).astype(float)
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    if not error <= SELF_CHECK_TOLERANCE:
        raise PolycastError(
            f"The self-check of device {device.location} differs from the CPU by a relative "
            f"{error:.1e}; expected at most {SELF_CHECK_TOLERANCE:.0e}. Update the driver, "
            'numba-cuda and PyTorch, or use device="cpu" (--device cpu).'
        )


def _expand_batches(plan: Plan, program: DeviceProgram, centers: Tensor) -> tuple[Tensor, Indices]:
    """Return the coefficients, in the memory that holds `centers`, and the kinks."""
    result = centers.new_empty((len(centers), *plan.shape))
    step, flagged = _select_batch_size(program), [np.zeros(0, np.int64)]
    for start in range(0, len(centers), step):
        rows = slice(start, start + step)
        flagged.append(start + _expand_batch(program, centers[rows], result[rows]))
        if step < len(centers):
            progress.report_progress("Expanding", min(1, rows.stop / len(centers)))
    numbers = np.concatenate(flagged)
    if not len(numbers):
        return result, np.zeros((0, 4), np.int64)
    # The CPU chooses the sides of kinks, removes singularities and words the errors.
    indices = torch.from_numpy(numbers).to(centers.device)
    repaired, kinks = plan.expand(centers[indices].cpu().numpy(), numbers)
    result[indices] = torch.from_numpy(repaired).to(result.device)
    return result, kinks


def _expand_batch(program: DeviceProgram, centers: Tensor, result: Tensor) -> Indices:
    """Fill `result`, and return the rows that need repair."""
    centers = centers.to(program.device.location)
    coefficients, flags = program.run(centers)
    result.copy_(coefficients)
    flags[:, 0] += coefficients.sum((1, 2)) * 0  # NaN unless all are finite
    needs_repair, is_near_pole = (flags != 0).cpu().numpy().T
    if len(rows := np.flatnonzero(is_near_pole & ~needs_repair)):
        coefficients = coefficients[rows]
        del flags  # frees the batch's memory
        changes = program.run(centers[rows], perturbs=True)[0] - coefficients
        sizes = (x.abs().amax(2).cpu().numpy() for x in (coefficients, changes))
        needs_repair[rows] = detect_cancellation(program.schedule, *sizes)
    return np.flatnonzero(needs_repair)


def _select_batch_size(program: DeviceProgram) -> int:
    available = int(MEMORY_FRACTION * program.device.get_free_bytes())
    if program.bytes_per_center > available:
        raise TooLargeError(
            f"One centre needs {program.bytes_per_center / 1e6:,.1f} MB on device "
            f"{program.device.location}, which has {available / 1e6:,.1f} MB available. Free its "
            'memory, lower the order, expand in fewer inputs (wrt=), or use device="cpu".'
        )
    return max(1, min(available, MAX_BATCH_BYTES) // program.bytes_per_center)
