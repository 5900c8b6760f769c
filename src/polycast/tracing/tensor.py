"""The symbolic tensor, and the primitives that turn its arithmetic into nodes.

A `Tensor` follows NumPy: operators, `np.tanh(x)`, `np.concatenate([x, c])` and the rest dispatch
to the rules in `numpy_rules`. Code written with NumPy calls therefore runs on constants (giving
arrays) and on tensors (building the graph) alike. A boolean tensor holds zeros and ones, and
an integer tensor holds values that are proved to fit its type.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from polycast.base.arrays import Floats, Indices, as_points
from polycast.base.errors import ModelError, UnsupportedError
from polycast.base.symbolic import Symbolic, find_symbolic
from polycast.graph.functions import get_function
from polycast.graph.maps import Dense
from polycast.graph.model import Model
from polycast.graph.nodes import Elementwise, Graph, Linear, Product, Select
from polycast.tracing.builder import Builder, check_size
from polycast.tracing.element_types import ObstacleError, check_float_type, check_integer_range
from polycast.tracing.verbatim import is_verbatim

# A Tensor, or a constant: an array or a number. NumPy's type stubs know nothing of
# __array_function__, so they would reject a Tensor in each of the calls that rules are written in.
type Operand = Any
type Axes = int | tuple[int, ...] | None
type Ints = Sequence[int]

FLOAT64, BOOL = np.dtype(np.float64), np.dtype(bool)

# A NumPy function, a ufunc, a (ufunc, method) pair or a SciPy ufunc's name -> its rule for tensors.
RULES: dict[Any, Callable[..., Operand]] = {}


class NeedsValueError(UnsupportedError):
    """A tensor was asked for the number that it stands for."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "The model uses the value of an input as a Python number, an index or a condition "
            "(data-dependent control flow). Write choices with np.where, np.maximum or np.clip, "
            "leave out float() and int(), and build results with np.array([...]) or np.stack."
        )


class UnsupportedAttributeError(UnsupportedError, AttributeError):
    """A tensor was asked for an attribute that arrays have and tensors lack."""


class Tensor(NDArrayOperatorsMixin, Symbolic):
    """An array of unknown real numbers, each one element of a graph under construction."""

    is_mutable_scalar = False  # a 0-d array, which += writes to, and not a NumPy scalar

    def __init__(self, builder: Builder, indices: ArrayLike, dtype: np.dtype = FLOAT64) -> None:
        self.builder = builder
        self.indices: Indices = np.asarray(indices)
        self.dtype = dtype  # float64, bool or an integer type

    def with_indices(self, indices: ArrayLike) -> Tensor:
        """Return other elements of the same type. A view of the indices is a view of the tensor."""
        return Tensor(self.builder, indices, self.dtype)

    def apply_graph(self, graph: Graph, model: Model | None = None) -> Tensor:
        """Replay `graph` on one point, giving (outputs,), or on n points, giving (n, outputs).

        The new nodes share their weights with `graph`, which may be that of `model`.
        """
        builder = self.builder
        points, single = as_points(self.indices, [""] * graph.n_inputs)
        arguments = points.astype(np.int64)
        builder.inlined_count += 1
        if model is not None and model.source is not None:
            builder.inner_calls.append((model, arguments))
        results = np.empty((len(points), graph.n_outputs), np.int64)
        for point, result in zip(arguments, results, strict=True):
            positions = [builder.gather_node(point)]
            for node in graph.nodes[1:]:
                sources = [positions[source] for source in node.sources]
                positions.append(builder.append(node.with_sources(sources)))
            result[:] = builder.get_node_indices(positions[-1])
        return Tensor(builder, results[0] if single else results)

    def lift(self, value: Operand) -> Tensor:
        return lift_value(value, self.builder)

    shape = property(lambda self: self.indices.shape)
    ndim = property(lambda self: self.indices.ndim)
    size = property(lambda self: self.indices.size)
    real = property(lambda self: self)
    T = property(lambda self: self.with_indices(self.indices.T))
    mT = property(lambda self: self.with_indices(self.indices.mT))

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.with_indices, self.indices)

    def __getitem__(self, key: Any) -> Tensor:
        _check_index(self.indices, key)
        return self.with_indices(self.indices[key])

    def __setitem__(self, key: Any, value: Operand) -> None:
        if self.dtype != FLOAT64:
            is_constant = find_symbolic(value) is None
            value = (np.asarray(value) if is_constant else self.lift(value)).astype(self.dtype)
        if isinstance(key, Tensor) and key.dtype == BOOL and np.size(value) == 1:  # x[x < 0] = 0
            mask = key[(..., *[None] * (self.ndim - key.ndim))]
            key, value = ..., RULES[np.where](mask, np.reshape(value, ()), self)
        _check_index(self.indices, key)
        self.indices[key] = get_indices(value, self.builder)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape})"

    def __copy__(self, memo: object = None) -> Tensor:
        return self.with_indices(self.indices.copy())

    __deepcopy__ = __copy__

    def _reject_conversion(self, *args: object) -> Operand:
        raise NeedsValueError

    __bool__ = __float__ = __int__ = __index__ = __round__ = _reject_conversion
    __floor__ = __ceil__ = __trunc__ = _reject_conversion

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Operand:
        target = kwargs.pop("out", (None,))[0]
        if method == "__call__":
            result = _call_rule(ufunc if ufunc in RULES else ufunc.__name__, ufunc, args, kwargs)
        else:
            result = _call_rule((ufunc, method), getattr(ufunc, method), args, kwargs)
        return result if target is None else _write_in_place(target, result, self.builder)

    def __array_function__(self, func: Any, types: object, args: Any, kwargs: Any) -> Operand:
        return _call_rule(func, func, args, kwargs)

    def __getattr__(self, name: str) -> Callable[..., Operand]:
        """x.sum(...) is np.sum(x, ...), and so on. Ufuncs on object arrays also come here."""
        if name.startswith("_") or not callable(function := vars(np).get(name)):
            error = UnsupportedAttributeError if hasattr(np.ndarray, name) else AttributeError
            raise error(f"A symbolic tensor has no attribute {name!r}.")
        return lambda *args, **kwargs: _call_rule(function, function, (self, *args), kwargs)

    def reshape(self, *shape: Any, **options: Any) -> Tensor:
        return self.with_indices(self.indices.reshape(*shape, **options))

    def transpose(self, *axes: Any) -> Tensor:
        return self.with_indices(self.indices.transpose(*axes))

    def flatten(self, order: Any = "C") -> Tensor:
        return self.with_indices(self.indices.flatten(order))

    def fill(self, value: Operand) -> None:
        self[...] = value

    def sort(self, axis: int = -1) -> None:
        self[...] = RULES[np.sort](self, axis)

    def item(self, *index: Any) -> Tensor:
        return self.with_indices(self.indices.item(*index))

    def tolist(self) -> Tensor | list[Operand]:
        return [row.tolist() for row in self] if self.ndim else self

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Tensor:
        target = np.dtype(dtype)
        if target == self.dtype:
            return self.__copy__() if copy else self
        if target == BOOL:
            return Tensor(self.builder, RULES[np.not_equal](self, 0.0).indices, BOOL)
        if target.kind not in "iu":
            if target != FLOAT64 and target.kind != "O":
                check_float_type(self.builder, target.name)
            return Tensor(self.builder, self.indices.copy())
        if self.dtype == FLOAT64:
            raise ObstacleError(f"a cast to {target}, which truncates (keep the value real)")
        check_integer_range(self.builder, self.indices, target)
        return Tensor(self.builder, self.indices.copy(), target)


def _write_in_place(target: Operand, result: Operand, builder: Builder) -> Operand:
    """Return the value of `target` after an update such as `target += x`."""
    if isinstance(target, Tensor):
        if not (target.ndim or target.is_mutable_scalar):  # a scalar is rebound
            return result
    elif target.dtype != object:
        # A constant array cannot hold a tensor, so its name is rebound. That is right unless the
        # array has another reference, which the NaN and the weak reference reveal.
        if builder.overwritten is not None:
            owner = target
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
            builder.overwritten.append((weakref.ref(owner), owner.copy()))
            target[...] = np.nan
        return np.broadcast_to(result, target.shape).copy()
    target[...] = result
    return target


def _call_rule(key: object, function: Any, args: Any, options: dict[str, Any]) -> Operand:
    """Run the rule `key` for a NumPy function, and give the result the type that NumPy would."""
    dtype = None
    if options:
        options = {k: v for k, v in options.items() if k not in ("out", "dtype") or v is not None}
        if "dtype" in options and np.dtype(options["dtype"]).kind == "f":
            dtype = options.pop("dtype")
    if key not in RULES or "out" in options or (options and isinstance(key, np.ufunc | str)):
        raise _make_unsupported_error(key, options if key in RULES else {})
    try:
        result = RULES[key](*args, **options)
    except TypeError as error:
        if "unexpected keyword" not in str(error):
            raise
        raise _make_unsupported_error(key, options) from None
    if dtype is not None:
        return result.astype(dtype)
    if isinstance(result, Tensor) and _has_discrete_tensor(args):
        return _cast_like_numpy(result, function, args, options)
    return result


def _make_unsupported_error(key: Any, options: dict[str, Any]) -> UnsupportedError:
    name = (
        f"{key[0].__name__}.{key[1]}" if isinstance(key, tuple) else getattr(key, "__name__", key)
    )
    used = f" with {', '.join(options)}=" if options else ""
    return UnsupportedError(
        f"{name}{used} is not supported on a model's input. Rewrite it with arithmetic and "
        "the NumPy functions that the manual lists."
    )


def _has_discrete_tensor(values: Sequence[Operand]) -> bool:
    for value in values:
        if type(value) is Tensor:
            if value.dtype != FLOAT64:
                return True
        elif isinstance(value, list | tuple) and _has_discrete_tensor(value):
            return True
    return False


def _cast_like_numpy(result: Tensor, function: Any, args: Any, options: dict[str, Any]) -> Tensor:
    """Rules compute on the reals. NumPy's own result type, found by running it on ones, says
    whether the result is a truth value, or an integer that must not wrap around."""

    def substitute(value: Operand) -> Operand:
        if isinstance(value, list | tuple):
            return type(value)(map(substitute, value))
        return np.ones(value.shape, value.dtype) if isinstance(value, Tensor) else value

    dtype = result.dtype
    with suppress(TypeError, ValueError), np.errstate(all="ignore"):
        dtype = function(*substitute(args), **options).dtype
    if dtype == result.dtype:
        return result
    if dtype == BOOL:
        return result.astype(BOOL)
    if dtype.kind not in "iu":
        return Tensor(result.builder, result.indices)
    check_integer_range(result.builder, result.indices, dtype)
    return Tensor(result.builder, result.indices, dtype)


def _check_index(indices: Indices, key: Any) -> None:
    """Refuse an index that depends on the input, or that would select too much."""
    parts = key if isinstance(key, tuple) else (key,)
    if not any(isinstance(part, np.ndarray | list | Tensor) for part in parts):
        return
    if find_symbolic(parts) is not None:
        raise NeedsValueError
    counted = [isinstance(p, np.ndarray | list) and np.asarray(p).dtype.kind in "iu" for p in parts]
    if indices.size and any(counted):
        marked = list(zip(parts, counted, strict=True))
        picks = np.broadcast_shapes(*(np.shape(part) for part, count in marked if count))
        one_pick = indices[tuple(0 if count else part for part, count in marked)]
        check_size(math.prod(picks) * np.size(one_pick))


def create_input_tensors(shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Start a graph whose inputs are tensors of these shapes, flattened and joined."""
    sizes = [math.prod(map(int, shape)) for shape in shapes]
    builder = Builder(sum(sizes))
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return [Tensor(builder, part.reshape(shape)) for part, shape in zip(parts, shapes, strict=True)]


def finish_graph(builder: Builder, outputs: Sequence[Any]) -> Graph:
    """The graph of these tensors or constants, flattened and joined."""
    return builder.finish(np.concatenate([get_indices(y, builder).ravel() for y in outputs]))


def as_constant(value: Operand) -> Floats:
    """A constant of the model in float64."""
    array = np.asarray(value)
    if array.dtype.kind in "cSU" or value is None:
        raise UnsupportedError(f"The model computes with {value!r:.40}. Use real numbers only.")
    return array.astype(np.float64, copy=False)


def is_boolean(value: Operand) -> bool:
    """Whether a tensor, a constant, or nested lists of both, hold only truth values."""
    if isinstance(value, Tensor):
        return value.dtype == BOOL
    if find_symbolic(value) is None:
        return bool(np.asarray(value).dtype == bool)
    return all(map(is_boolean, value.ravel() if isinstance(value, np.ndarray) else value))


def lift_value(value: Operand, builder: Builder) -> Tensor:
    """`value` as a tensor. Arithmetic on it then stays in the graph, where proofs can see it."""
    if isinstance(value, Tensor):
        return Tensor(builder, get_indices(value, builder), value.dtype)
    return Tensor(builder, get_indices(value, builder), BOOL if is_boolean(value) else FLOAT64)


def get_indices(value: Operand, builder: Builder) -> Indices:
    """The elements of a tensor, of a constant, or of nested lists or an object array of both."""
    if isinstance(value, Tensor):
        if value.builder is not builder:
            raise ModelError(
                "The function uses a value that it kept from an earlier call. "
                "Make it depend on its arguments only."
            )
        return value.indices
    if find_symbolic(value) is None:
        return builder.add_constant(as_constant(value))
    if isinstance(value, np.ndarray):
        return get_indices(value.tolist(), builder)
    parts = [get_indices(item, builder) for item in value]
    check_size(sum(part.size for part in parts))
    return np.array(parts)


def find_builder(value: Operand) -> Builder | None:
    """The builder of the first tensor in `value`, or None if it is constant."""
    found = find_symbolic(value)
    return None if found is None else found.builder


def _broadcast_flat(
    *arrays: Any, builder: Builder
) -> tuple[list[Operand], Callable[[Indices], Tensor]]:
    """Broadcast and flatten elements and constants; also return how to restore the result's shape.

    If the first is a whole node in another order, the work is done in that node's order, which
    saves gathering it. A single constant stays single.
    """
    shapes = {array.shape for array in arrays if array.ndim}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    size = math.prod(shape)
    check_size(size)

    def flatten(array: Any) -> Operand:
        if array.ndim == 0 and array.dtype == np.float64:
            return array
        return (array if array.size == size else np.broadcast_to(array, shape)).ravel()

    flat = [flatten(array) for array in arrays]
    order = builder.find_node_order(flat[0])
    if order is None:
        return flat, lambda indices: Tensor(builder, indices.reshape(shape))
    position = flat[0] - flat[0][order[0]]
    in_order = [array[order] if array.ndim else array for array in flat]
    return in_order, lambda indices: Tensor(builder, indices[position].reshape(shape))


def apply_function(x: Operand, name: str, *parameters: float) -> Operand:
    """The elementwise function `name` from `functions`, on a tensor or a constant."""
    record = get_function(name, *parameters)
    if not isinstance(x, Tensor):
        with np.errstate(all="ignore"):
            return record.value(as_constant(x))
    builder = x.builder
    (indices,), restore = _broadcast_flat(x.indices, builder=builder)
    if indices.size == 0:
        return restore(indices)
    source = builder.gather_node(indices)
    node = Elementwise(indices.size, source, record, builder.label)
    return restore(builder.get_node_indices(builder.append_cached((source, record), lambda: node)))


def combine_linear(scaled: Sequence[tuple[Tensor, Any]], bias: Operand = None) -> Tensor:
    """bias + Σ tensor · weight, with broadcasting; the weights and the bias are constants."""
    builder, count = scaled[0][0].builder, len(scaled)
    constants = [weight for _, weight in scaled] + ([] if bias is None else [bias])
    flat, restore = _broadcast_flat(
        *[get_indices(tensor, builder) for tensor, _ in scaled],
        *map(as_constant, constants),
        builder=builder,
    )
    pairs = list(zip(flat[:count], flat[count : 2 * count], strict=True))
    size, offset = flat[0].size, flat[-1] if bias is not None and flat[-1].any() else None
    # A mask's x - ∞, and any multiple or shift of it, is a constant, which a softmax leaves out.
    for i, (indices, weights) in enumerate(pairs if builder.holds_infinity else ()):
        if (masked := np.isinf(values := builder.get_constant_values(indices))).any():
            with np.errstate(invalid="ignore"):
                offset = np.where(masked, values, 0.0) * weights + (0 if offset is None else offset)
            pairs[i] = np.where(masked, builder.add_constant(np.zeros(())), indices), weights
    terms = tuple(
        [
            term
            for indices, weights in pairs
            for term in builder.build_scaled_terms(indices, weights)
        ]
    )
    if offset is None:
        return restore(builder.add(Linear(size, terms)))
    offset = np.full(size, offset)
    infinite = np.isinf(offset)
    indices = builder.add(Linear(size, terms, np.where(infinite, 0.0, offset)))
    if infinite.any():
        indices[infinite] = builder.add_constant(offset[infinite])
    return restore(indices)


def multiply_tensors(left: Tensor, right: Tensor) -> Tensor:
    builder = left.builder
    (a, b), restore = _broadcast_flat(left.indices, get_indices(right, builder), builder=builder)
    if a.size == 0:
        return restore(a)
    first = builder.gather_node(a)
    second = first if a[-1] == b[-1] and (a == b).all() else builder.gather_node(b)
    for gate, u in ((first, second), (second, first)):  # u · σ(u) is tighter as one function
        node = builder.nodes[gate]
        if isinstance(node, Elementwise) and (node.function.name, node.source) == ("sigmoid", u):
            return restore(
                apply_function(Tensor(builder, builder.get_node_indices(u)), "silu").indices
            )
    key = frozenset((first, second))
    return restore(
        builder.get_node_indices(builder.append_cached(key, lambda: Product(a.size, first, second)))
    )


def sum_weighted(x: Tensor, weights: Operand) -> Tensor:
    """Σ x · weights along the last axis, as one sparse node; both are broadcast."""
    check_size(math.prod(np.broadcast_shapes(x.shape, np.shape(weights))))
    indices, factors = np.broadcast_arrays(x.indices, as_constant(weights))
    flat = math.prod(indices.shape[:-1]), indices.shape[-1]
    node = Linear(
        flat[0], x.builder.build_sparse_terms(indices.reshape(flat), factors.reshape(flat))
    )
    return Tensor(x.builder, x.builder.add(node).reshape(indices.shape[:-1]))


def multiply_dense(x: Tensor, weights: Operand) -> Tensor:
    """x (..., k) times a constant matrix (k, n)."""
    if x.shape[-1] != weights.shape[0]:
        raise ValueError(f"cannot multiply shapes {x.shape} and {weights.shape}")
    builder, repeat, width = x.builder, math.prod(x.shape[:-1]), weights.shape[1]
    check_size(max(x.size, repeat * width))
    owned = builder.copy_weights(weights if weights.dtype.kind == "f" else as_constant(weights))
    terms = (
        ((builder.gather_node(x.indices), Dense(owned, repeat, is_verbatim(weights))),)
        if x.size
        else ()
    )
    indices = builder.add(Linear(repeat * width, terms))
    return Tensor(builder, indices.reshape((*x.shape[:-1], width)))


def select_by_key(keys: Tensor, values: Tensor | None = None, free: bool = False) -> Operand:
    """Along the last axis, the value whose key is largest; without `values`, the largest key."""
    builder, (*shape, group) = keys.builder, keys.shape
    selected = keys if values is None else values
    if group == 0:
        raise ValueError("cannot take the maximum of nothing")
    if group == 1 or keys.size == 0:
        return selected[..., 0].copy()
    check_size(keys.size)
    key_node = builder.gather_node(keys.indices)
    value_node = key_node if values is None else builder.gather_node(get_indices(values, builder))
    node = Select(math.prod(shape), key_node, value_node, group, free, builder.label)
    return selected.with_indices(builder.add(node).reshape(shape))
