"""Read-only arrays, and the base class of the records that hold them."""

import numpy as np
from numpy.typing import NDArray


def freeze_array[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    """Take ownership of `array`: make its memory read-only, and return a view of it.

    NumPy lets anyone set the flag back on an array that owns its memory, but not on such a view.
    """
    array.setflags(write=False)
    if isinstance(array.base, np.ndarray):
        array.base.setflags(write=False)
        return array
    return array.view()


class FrozenRecord:
    """Base of frozen dataclasses whose arrays are read-only, in pickles and deep copies too."""

    def __post_init__(self) -> None:
        fields = vars(self)
        for name, value in fields.items():
            if isinstance(value, np.ndarray):
                fields[name] = freeze_array(value)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.__post_init__()
