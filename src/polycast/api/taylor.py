"""`taylor`."""

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.expansions import Expansions, build_polynomial
from polycast.api.polynomial import Polynomial
from polycast.base.arrays import Floats, as_count, as_floats, as_indices, as_points, require_finite
from polycast.base.errors import InputError, TooLargeError
from polycast.base.names import get_labels
from polycast.expansion import cuda
from polycast.expansion.batches import ExpansionRequest, expand_in_batches
from polycast.expansion.cuda import DeviceArray
from polycast.expansion.plan import Plan, get_expansion_plan
from polycast.files.access import PathLike
from polycast.graph.model import Model
from polycast.importers import ModelSource, load_model_at
from polycast.parallel.device import as_device_name
from polycast.parallel.protocols import Executor
from polycast.polynomial.terms import MAX_COEFFICIENTS

type Inputs = int | str | Sequence[int | str] | None


@overload
def taylor(
    model: ModelSource, at: float | Sequence[float], order: int, *, wrt: Inputs = None,
    executor: Executor | None = None, checkpoint: PathLike | None = None, device: str = "cpu",
) -> Polynomial: ...  # fmt: skip
@overload
def taylor(
    model: ModelSource, at: Sequence[Sequence[float]], order: int, *, wrt: Inputs = None,
    executor: Executor | None = None, checkpoint: PathLike | None = None, device: str = "cpu",
) -> Expansions: ...  # fmt: skip
@overload
def taylor(  # an array's type does not say whether it is one centre or many
    model: ModelSource, at: ArrayLike | DeviceArray, order: int, *, wrt: Inputs = None,
    executor: Executor | None = None, checkpoint: PathLike | None = None, device: str = "cpu",
) -> Polynomial | Any: ...  # fmt: skip
def taylor(
    model: ModelSource,
    at: ArrayLike | DeviceArray,
    order: int,
    *,
    wrt: Inputs = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    device: str = "cpu",
) -> Polynomial | Expansions | Expansions[DeviceArray]:
    """Compute a model's exact Taylor polynomial, with every term up to `order`.

    The polynomial is local: for the error away from the centre, see `certify` and `approximate`.
    If units lie exactly on kinks, it is that of one smooth piece that touches the centre, and lists
    those units in `kinks`.

    Parameters
    ----------
    model : ModelSource
        A `Model`, or anything that `load_model` takes.
    at : array_like
        One centre, one number for all inputs, or (k, inputs) centres. With a CUDA `device`, it may
        be a torch, CuPy or JAX array on the GPU. A trained machine takes rows of a data frame.
    order : int
        The highest degree.
    wrt : sequence of int or str, optional
        The inputs to expand in, by index or name. They become the polynomial's inputs, and the
        others are fixed at the centre. The default is all.
    executor : Executor, optional
        A `concurrent.futures` executor or a Dask client, for many centres on the CPU.
    checkpoint : path, optional
        A file that keeps finished centres, from which the same call resumes.
    device : {"cpu", "cuda", "cuda:N"}
        Where to compute. A GPU needs the `cuda` extra.

    Returns
    -------
    Polynomial or Expansions
        A polynomial for one centre, and a sequence of k polynomials for (k, inputs) centres.

    Raises
    ------
    SingularityError
        If the model has no Taylor polynomial at a centre. The message names the operation.
    TooLargeError
        If the job is past the limits. The message says what would fit.
    InputError
        If an argument is invalid, or `device` is not available.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> print(pc.taylor(np.tanh, at=0, order=3))
    y0 = x0 - 0.333333*x0^3
    """
    order = as_count(order, "order")
    if hasattr(model, "encode_center"):  # a trained machine
        at = model.encode_center(at)
    if device != "cpu" and as_device_name(device) != "cpu":
        if executor is not None or checkpoint is not None:
            raise InputError(
                f"device={str(device)!r} runs in this process, so executor and checkpoint "
                "(--workers, --scheduler, --checkpoint) must be left out."
            )
        return _expand_on_gpu(model, at, order, wrt, str(device))
    if type(model) is not Model:
        model = load_model_at(model, at)
    centers, is_single = _convert_centers(at, model)
    plan = _get_plan(model, order, wrt, len(centers))
    variables = None if wrt is None else plan.wrt
    if executor is None and checkpoint is None:
        coefficients, kinks = plan.expand(centers)
    else:
        request = ExpansionRequest(model.graph, order, variables)
        coefficients, kinks = expand_in_batches(request, centers, executor, checkpoint)
    if is_single:
        return build_polynomial(model, coefficients[0], centers[0], order, variables, kinks)
    return Expansions(model, coefficients, centers, order, variables, kinks)


def _expand_on_gpu(
    source: ModelSource, at: ArrayLike | DeviceArray, order: int, wrt: Inputs, device: str
) -> Polynomial | Expansions | Expansions[DeviceArray]:
    cuda.require_extra()
    from polycast.expansion.cuda.expand import expand_on_device
    from polycast.expansion.cuda.interchange import download_array, get_exporter, import_centers

    if cuda.is_on_device(at) and len(at.shape) == 2:
        model = source
        if not isinstance(model, Model):
            model = load_model_at(source, download_array(at)[:1])
        export, tensor = get_exporter(at), import_centers(at, model.n_inputs)
        plan = _get_plan(model, order, wrt, len(tensor))
        result, kinks = expand_on_device(plan, tensor, device)
        return Expansions(model, export(result), export(tensor), order, plan.wrt, kinks)
    at = download_array(at) if cuda.is_on_device(at) else at
    model = load_model_at(source, at)
    centers, is_single = _convert_centers(at, model)
    plan = _get_plan(model, order, wrt, len(centers))
    coefficients, kinks = expand_on_device(plan, centers, device)
    expansions = Expansions(model, coefficients, centers, order, plan.wrt, kinks)
    return expansions[0] if is_single else expansions


def _get_plan(model: Model, order: int, wrt: Inputs, center_count: int) -> Plan:
    variables = None if wrt is None else as_indices(wrt, model.input_names, "wrt")
    if variables == ():
        raise InputError("wrt is empty. List at least one input, or leave it out to use all.")
    plan = get_expansion_plan(model.graph, order, variables)
    term_count, output_count = plan.shape
    if center_count * term_count * output_count > MAX_COEFFICIENTS:
        raise TooLargeError(
            f"at has {center_count:,} centres with {term_count:,} terms each, past the limit of "
            f"{MAX_COEFFICIENTS:,} coefficients. Expand at most "
            f"{MAX_COEFFICIENTS // (term_count * output_count):,} centres in one call."
        )
    return plan


def _convert_centers(at: object, model: Model) -> tuple[Floats, bool]:
    """Return a private (k, inputs) copy of `at`, and whether it is a single centre."""
    if type(at) is np.ndarray and at.shape == (model.n_inputs,) and at.dtype.char == "d":
        if math.isfinite(sum(at.tolist())):  # the usual call, with the fewest steps
            return at[None].copy(), True
    elif type(at) is not np.ndarray and get_labels(at) is None:
        at = as_floats(at, "at")
    if isinstance(at, np.ndarray) and at.ndim == 0:
        at = np.full(model.n_inputs, at)
    centers, is_single = as_points(at, model.input_names, "at")
    require_finite(centers[0] if is_single else centers, "at")
    return centers.copy(), is_single
