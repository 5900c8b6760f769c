"""A result as a PyTorch module."""

from collections.abc import Callable

import numpy as np
import torch

from polycast.base.errors import InputError
from polycast.export.programs import build_vector_code
from polycast.ir.lowering import adopt_data_box
from polycast.polynomial.box import get_box_bounds
from polycast.polynomial.representation import Representation

_OPERATORS: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "greater": lambda a, b: (a > b).to(a.dtype),
    "greater_equal": lambda a, b: (a >= b).to(a.dtype),
    "matmul": torch.matmul,
    "columns": lambda value, indices: value.index_select(1, indices),
    "concatenate": lambda *values: torch.cat(values, dim=1),
    "select_side": lambda a, b: (a >= b).long(),
    "rows": lambda table, index: table[index[:, 0]],
}


class PolynomialModule(torch.nn.Module):  # type: ignore[misc]  # mypy skips torch
    """(..., inputs) -> (..., outputs). It computes in float64 and returns the input's type."""

    def __init__(self, p: Representation, extrapolate: bool) -> None:
        super().__init__()
        self.vector_code = build_vector_code(p, can_index=True, slack=None)
        region = adopt_data_box(p).region
        for name, values in self.vector_code.constants.items():
            self.register_buffer(name, torch.tensor(values))
        self.checks_region = region is not None and not extrapolate
        if region is not None:
            self.register_buffer("bounds", torch.tensor(np.stack(get_box_bounds(region))))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        input_count = self.vector_code.widths["x"]
        if x.ndim == 0 or x.shape[-1] != input_count:
            raise InputError(f"x has shape {tuple(x.shape)}; expected (..., {input_count}).")
        constants = dict(self.named_buffers())
        dtype = next(buffer.dtype for buffer in constants.values() if buffer.is_floating_point())
        points, result_type = (
            x.reshape(-1, input_count).to(dtype),
            x.dtype if x.is_floating_point() else dtype,
        )
        if self.checks_region:  # in float32, a side of the region is its nearest float32
            lowers, uppers = constants["bounds"].to(result_type)
            if ((points[:, None] < lowers) | (points[:, None] > uppers)).any(2).all(1).any():
                raise InputError(
                    "A point is outside the box. Approximate on a larger box, or use "
                    "to_torch(extrapolate=True) and give up the error bound."
                )
        y = self.vector_code.run(_OPERATORS, points, constants)[0]
        return y.reshape(*x.shape[:-1], y.shape[1]).to(result_type)
