"""The base class of the public objects that hold a `Representation`."""

from collections.abc import Callable
from functools import cached_property
from typing import NoReturn, Self

import numpy as np

from polycast.base.errors import PolycastError
from polycast.polynomial.frozen import freeze_array
from polycast.polynomial.representation import Representation


class ImmutableError(PolycastError, AttributeError):
    """An attribute of a result was assigned to or deleted."""


class Immutable:
    """Named coefficients that cannot change, so that a proved bound stays true.

    Attributes
    ----------
    input_names, output_names : tuple of str
    n_inputs, n_outputs, n_terms : int
    order : int
        The highest degree.
    representation : Representation
        The plain arrays.
    """

    representation: Representation

    @classmethod
    def from_representation(cls, representation: Representation, **attributes: object) -> Self:
        """Wrap a representation of this kind, with the extra `attributes` of a subclass."""
        self = cls.__new__(cls)
        vars(self)["representation"] = representation
        for name, value in attributes.items():
            vars(self)[name] = freeze_array(value) if isinstance(value, np.ndarray) else value
        return self

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return self.representation.input_names

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return self.representation.output_names

    @cached_property
    def order(self) -> int:
        return self.representation.order

    @property
    def n_inputs(self) -> int:
        return len(self.input_names)

    @property
    def n_outputs(self) -> int:
        return len(self.output_names)

    @property
    def n_terms(self) -> int:
        return int(self.representation.coefficients.shape[1])

    def __setattr__(self, name: str, value: object) -> NoReturn:
        self.__delattr__(name)

    def __delattr__(self, name: str) -> NoReturn:
        raise ImmutableError(
            f"Cannot change {name!r}: a {type(self).__name__} is immutable. Use with_coefficients "
            "or rename, which return a changed copy."
        )

    def _get_attributes(self) -> dict[str, object]:
        """Return the extra attributes of `from_representation`, without what is cached."""
        return {
            name: value
            for name, value in vars(self).items()
            if name != "representation"
            and not isinstance(getattr(type(self), name, None), cached_property)
        }

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[object, ...]]:
        return _restore, (type(self), self.representation, self._get_attributes())


def _restore[T: Immutable](cls: type[T], p: Representation, attributes: dict[str, object]) -> T:
    return cls.from_representation(p, **attributes)
