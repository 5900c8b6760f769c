"""Exchanging arrays with torch, CuPy and JAX through DLPack, with no copy to the host."""

import sys
from collections.abc import Callable

import numpy as np
import torch

from polycast.base.arrays import Floats, require_finite
from polycast.base.errors import InputError
from polycast.expansion.cuda import DeviceArray


def import_centers(at: DeviceArray, input_count: int) -> torch.Tensor:
    """Return a float64 copy of (k, inputs) centres, on their device."""
    centers = _as_tensor(at)
    if centers.shape[1] != input_count or centers.is_complex():
        raise InputError(
            f"at has shape {tuple(centers.shape)} and type {centers.dtype}; expected real numbers "
            f"of shape (centres, {input_count})."
        )
    centers = centers.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    if not centers.isfinite().all():
        require_finite(centers.cpu().numpy(), "at")
    return centers


def get_exporter(at: DeviceArray) -> Callable[[torch.Tensor], DeviceArray]:
    """Return the function that turns a tensor into an array of the same library as `at`."""
    if isinstance(at, torch.Tensor):
        return lambda tensor: tensor
    if type(at).__module__.partition(".")[0] == "cupy":
        return lambda tensor: sys.modules["cupy"].from_dlpack(tensor)
    namespace = at.__array_namespace__()  # type: ignore[attr-defined]
    if namespace.result_type(float) != np.float64:
        raise InputError(
            "at is a JAX array, and JAX would round the coefficients to float32. Call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    return lambda tensor: namespace.from_dlpack(tensor)


def download_array(array: DeviceArray) -> Floats:
    """Return a copy on the host."""
    tensor = _as_tensor(array)
    return np.asarray((tensor.double() if tensor.is_floating_point() else tensor).cpu())


def _as_tensor(array: DeviceArray) -> torch.Tensor:
    return array.detach() if isinstance(array, torch.Tensor) else torch.from_dlpack(array)
