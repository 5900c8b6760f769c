"""The `device` argument."""

import re

from polycast.base.errors import InputError


def as_device_name(device: object) -> str:
    """Return "cpu", "cuda" or "cuda:N", from such a name or a torch.device."""
    if not re.fullmatch(r"cpu|cuda(:\d{1,4})?", name := str(device)):
        raise InputError(f'device is {name!r:.60}; expected "cpu", "cuda" or "cuda:N".')
    return name


def require_cpu(device: object) -> None:
    """Refuse every device but the CPU, so that no caller believes that another was used."""
    if (name := as_device_name(device)) != "cpu":
        raise InputError(
            f"device={name!r} is not available: this job has no GPU backend, only taylor has. "
            'Use device="cpu" (--device cpu).'
        )
