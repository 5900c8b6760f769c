"""A CUDA device: finding it, its memory, and launching kernels on it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from numba import cuda
from numba.cuda.core import config
from numpy.typing import NDArray

from polycast.base.errors import InputError

WARP_SIZE = 32
MIN_BLOCKS, MAX_BLOCKS = 128, 2**20  # numba warns of a smaller grid; the kernels loop over more


@cache
def get_device(name: str) -> Device:
    """Return the device "cuda:N", or raise InputError if it cannot be used."""
    if config.ENABLE_CUDASIM:
        return SimulatedDevice(torch.device("cpu"))
    if not (torch.cuda.is_available() and cuda.is_available()):
        cause = "no NVIDIA driver with a GPU was found"
        if not torch.version.cuda:
            cause = "this build of PyTorch has no CUDA support"
        raise InputError(
            f"device={name!r} is not available: {cause}. Check that nvidia-smi lists a GPU and "
            'that torch.cuda.is_available() is true, or use device="cpu" (--device cpu).'
        )
    index, count = int(re.sub(r"\D", "", name) or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(
            f"device={name!r} does not exist: this machine has {count} CUDA devices. "
            f'Use "cuda:0" to "cuda:{count - 1}".'
        )
    return Device(torch.device("cuda", index))


class Device:
    """One GPU. Kernels and matrix products are queued on PyTorch's default stream."""

    def __init__(self, location: torch.device) -> None:
        self.location = location

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current device. Work in the block follows the caller's stream, and ends."""
        stream = torch.cuda.default_stream(self.location)
        stream.wait_stream(torch.cuda.current_stream(self.location))
        with (
            torch.cuda.device(self.location),
            torch.cuda.stream(stream),
            cuda.gpus[self.location.index],
        ):
            yield
        stream.synchronize()

    def get_free_bytes(self) -> int:
        """Return the free memory, with what PyTorch has cached and does not use."""
        cached = torch.cuda.memory_reserved(self.location) - torch.cuda.memory_allocated(
            self.location
        )
        return int(torch.cuda.mem_get_info(self.location)[0] + cached)

    def upload_array(self, array: NDArray[np.generic]) -> torch.Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(self.location)

    def wrap_tensor(self, tensor: torch.Tensor) -> object:
        """Return a view of `tensor` that kernels accept."""
        return cuda.as_cuda_array(tensor, sync=False)

    def launch_kernel(
        self, kernel: Callable[..., None], width: int, height: int, *arguments: object
    ) -> None:
        """Run `kernel` with `width` threads along x, and up to `height` along y."""
        columns = WARP_SIZE * max(1, 4 // height)
        block_count = min(max(-(-width // columns), MIN_BLOCKS), MAX_BLOCKS)
        kernel[block_count, (columns, height)](*arguments)  # type: ignore[index]


class SimulatedDevice(Device):
    """numba's simulator (NUMBA_ENABLE_CUDASIM=1), where each CUDA thread is a Python thread."""

    @contextmanager
    def activate(self) -> Iterator[None]:
        yield

    def get_free_bytes(self) -> int:
        return 2**30

    def wrap_tensor(self, tensor: torch.Tensor) -> object:
        return tensor.numpy()

    def launch_kernel(
        self, kernel: Callable[..., None], width: int, height: int, *arguments: object
    ) -> None:
        kernel[2, (2, min(height, 2))](*arguments)  # type: ignore[index]
