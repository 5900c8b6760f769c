"""A private copy of a function, in which NumPy and `math` accept symbolic tensors everywhere.

NumPy hands a call to a tensor only if the tensor is itself an argument. So `np.array([a, b])`
gives an object array, which `np.linalg.solve` rejects, and `math.sin(a)` asks for a float. The copy
runs the same code, but looks its global names up here. Nothing outside the copy is changed.
"""

import builtins
import math
from collections.abc import Callable
from functools import partial, reduce
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from polycast.base.symbolic import find_symbolic, stack_symbolic
from polycast.tracing import activations
from polycast.tracing.builder import Builder
from polycast.tracing.element_types import check_float_type
from polycast.tracing.guards import is_library_module
from polycast.tracing.tensor import RULES, apply_function, lift_value

_CONVERTERS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
_ALLOCATORS = (
    *_CONVERTERS, np.zeros, np.empty, np.ones, np.full, np.eye, np.identity, np.diag,
    np.zeros_like, np.empty_like, np.ones_like, np.full_like,
)  # fmt: skip


def _convert_tensor(copy_by_default: bool, value: Any, dtype: Any = None, **options: Any) -> Any:
    tensor = stack_symbolic(value)
    if dtype is not None and np.dtype(dtype) != tensor.dtype:
        tensor = tensor.astype(dtype)
    tensor = tensor[(None,) * (options.get("ndmin", 0) - tensor.ndim)]  # a new object
    tensor = tensor.copy() if options.get("copy", copy_by_default) else tensor
    tensor.is_mutable_scalar = True
    return tensor


def _reduce_pairwise(pairwise: Any, *values: Any) -> Any:
    return reduce(pairwise, values[0] if len(values) == 1 else values)


# What stands in for a function when one of its arguments holds a tensor.
_ON_TENSORS: dict[Any, Callable[..., Any]] = {
    **{converter: partial(_convert_tensor, converter is np.array) for converter in _CONVERTERS},
    **{
        getattr(math, name): getattr(np, name)
        for name in (
            "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh",
            "acosh", "atanh", "exp", "exp2", "expm1", "log2", "log10", "log1p", "sqrt", "cbrt",
            "pow", "fabs", "copysign", "degrees", "radians",
        )
    },
    math.log: lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    math.hypot: lambda *coordinates: np.linalg.norm(stack_symbolic(coordinates)),
    math.erf: lambda x: apply_function(x, "erf"),
    np.full: lambda shape, value, dtype=None: np.broadcast_to(
        stack_symbolic(value), shape
    ).astype(dtype or float),
    builtins.max: partial(_reduce_pairwise, np.maximum),
    builtins.min: partial(_reduce_pairwise, np.minimum),
}  # fmt: skip
_SCIPY_ON_TENSORS: dict[str, Callable[..., Any]] = {
    "softmax": lambda x, axis=None: activations.softmax(stack_symbolic(x), axis),
    "log_softmax": lambda x, axis=None: activations.log_softmax(stack_symbolic(x), axis),
    "logsumexp": lambda a, axis=None, keepdims=False: activations.logsumexp(
        stack_symbolic(a), axis, keepdims
    ),
    "solve": lambda a, b, assume_a=None: RULES[np.linalg.solve](a, b),
    "inv": RULES[np.linalg.inv],
    "det": RULES[np.linalg.det],
}


def copy_for_tracing(function: Any, writable_in: Builder | None = None) -> Any:
    """`function`, and the helpers that it names, made to accept tensors.

    With `writable_in`, the real arrays that they create are tensors of that graph, so that
    `dx = np.zeros(2); dx[0] = ...` works, at the price of not knowing their values.
    """
    if isinstance(method := type(function).__call__, FunctionType):
        function = MethodType(method, function)
    return _Substitutes(writable_in).substitute(function)


class _Substitutes:
    def __init__(self, writable_in: Builder | None) -> None:
        self.writable_in = writable_in
        self.copies: dict[FunctionType, FunctionType] = {}
        self.scopes: dict[int, _Globals] = {}

    def substitute(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return _Module(value, self)
        if isinstance(value, MethodType):
            return MethodType(self.substitute(value.__func__), value.__self__)
        if isinstance(value, partial):
            return partial(
                self.substitute(value.func), *map(self.substitute, value.args), **value.keywords
            )
        if not callable(value) or isinstance(value, type) or type(value).__hash__ is None:
            return value
        if type(value).__module__.startswith("numba."):  # a compiled function keeps its source
            value = getattr(value, "py_func", value)
        package = str(getattr(value, "__module__", "")).partition(".")[0]
        if package == "scipy" and getattr(value, "__name__", "") in _SCIPY_ON_TENSORS:
            return _Dispatcher(value, _SCIPY_ON_TENSORS[value.__name__], None)
        if isinstance(value, np.ufunc) or package in ("numpy", "math", "builtins"):
            writable_in = self.writable_in if value in _ALLOCATORS else None
            return _Dispatcher(value, _ON_TENSORS.get(value), writable_in)
        return self._copy(value) if isinstance(value, FunctionType) else value

    def _copy(self, function: FunctionType) -> FunctionType:
        if function in self.copies:
            return self.copies[function]
        scope = function.__globals__
        if not is_library_module(scope.get("__name__")):
            scope = self.scopes.setdefault(id(scope), _Globals(scope, self))
        # A library's wrapper keeps its own globals, but may enclose the user's function.
        originals = function.__closure__ or ()
        cells = tuple(CellType() if _holds_code(cell) else cell for cell in originals)
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        self.copies[function] = copy  # before its cells are filled, since it may enclose itself
        for cell, original in zip(cells, originals, strict=True):
            if cell is not original:
                cell.cell_contents = self.substitute(original.cell_contents)
        return copy


def _holds_code(cell: CellType) -> bool:
    if cell == CellType():  # not yet assigned
        return False
    return callable(cell.cell_contents) or isinstance(cell.cell_contents, ModuleType)


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], substitutes: _Substitutes) -> None:
        super().__init__({k: v for k, v in real.copy().items() if k.startswith("__")})
        self.real, self.substitutes = real, substitutes

    def __missing__(self, name: str) -> Any:
        is_builtin = name in ("max", "min") and name not in self.real
        self[name] = self.substitutes.substitute(
            getattr(builtins, name) if is_builtin else self.real[name]
        )
        return self[name]


class _Module:
    def __init__(self, module: ModuleType, substitutes: _Substitutes) -> None:
        self.__module, self.__substitutes = module, substitutes

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := self.__substitutes.substitute(getattr(self.__module, name)))
        return value


class _Dispatcher:
    """A library's function that also looks for tensors inside lists and object arrays."""

    def __init__(self, function: Any, on_tensors: Any, writable_in: Builder | None) -> None:
        self.function, self.on_tensors, self.writable_in = function, on_tensors, writable_in

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, tensor = self.function, find_symbolic(args)
        if tensor is None:
            result = function(*args, **kwargs)
            if self.writable_in is not None and result.dtype.kind == "f":
                check_float_type(self.writable_in, result.dtype.name)
                result = lift_value(result, self.writable_in)
                result.is_mutable_scalar = True
            return result
        if self.on_tensors is not None:
            return self.on_tensors(*args, **kwargs)
        if isinstance(function, np.ufunc):
            return function(*map(stack_symbolic, args), **kwargs)
        if function in RULES:
            return tensor.__array_function__(function, (), args, kwargs)
        return function(*args, **kwargs)
