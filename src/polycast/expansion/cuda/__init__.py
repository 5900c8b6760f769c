"""The CUDA back end. It runs the same operations as the CPU, on the same tables and records.

PyTorch holds the arrays and multiplies the matrices; numba-cuda compiles the other kernels. Both
are imported only when a CUDA device is requested.
"""

from typing import Protocol, TypeIs

from polycast.base.errors import import_extra

_DLPACK_CUDA_DEVICES = 2, 13  # kDLCUDA and kDLCUDAManaged


class DeviceArray(Protocol):
    """An array of torch, CuPy or JAX."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self, index: int | None, /) -> DeviceArray: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


def is_on_device(value: object) -> TypeIs[DeviceArray]:
    """Return whether `value` is an array in the memory of a CUDA device."""
    get_device = getattr(value, "__dlpack_device__", None)
    return get_device is not None and get_device()[0] in _DLPACK_CUDA_DEVICES


def require_extra() -> None:
    """Raise MissingExtraError unless the back end's libraries are installed."""
    for module in "numba_cuda", "torch":
        import_extra(module, "cuda")
