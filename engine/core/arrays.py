"""Array types, and NumPy structured arrays that are declared as annotated classes."""

from collections.abc import Iterator
from dataclasses import astuple
from functools import cache
from typing import Annotated, Any, Generic, Protocol, TypeVar, get_args, get_origin, get_type_hints, overload

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Float32s = NDArray[np.float32]
Int32s = NDArray[np.int32]
Uint8s = NDArray[np.uint8]
Single = Annotated[float, "32 bits"]
_NUMBERS = {int: np.int64, float: np.float64, bool: np.bool_, Single: np.float32}
_ELEMENTS = {Floats: np.float64, Ints: np.int64, Float32s: np.float32, Int32s: np.int32, Uint8s: np.uint8}

Row = TypeVar("Row")
Value = TypeVar("Value")


class Array(Protocol[Row]):
    """A one-dimensional structured array. The annotations of the class `Row` are its fields."""

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: str) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "Array[Row]": ...
    def __setitem__(self, index: Any, value: Row | Any) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Row]: ...
    def take(self, indices: Any) -> "Array[Row]": ...
    def view(self, dtype: Any) -> Any: ...
    def item(self) -> tuple[Any, ...]: ...


def element_of(hint: Any) -> np.dtype[Any] | None:
    """The dtype of an array annotation; None for any other annotation."""
    if get_origin(hint) is Array:
        return dtype_of(get_args(hint)[0])
    return np.dtype(_ELEMENTS[hint]) if hint in _ELEMENTS else None


@cache
def dtype_of(hint: Any) -> np.dtype[Any]:
    """A field is a number, another annotated class, or `Annotated[an array type, its shape]`."""
    if hint in _NUMBERS:
        return np.dtype(_NUMBERS[hint])
    if get_origin(hint) is Annotated:
        return np.dtype((element_of(get_args(hint)[0]), get_args(hint)[1:]))
    fields = {name: dtype_of(field) for name, field in get_type_hints(hint, include_extras=True).items()}
    # np.record gives Python the fields as attributes too. NumPy cannot align one, so the offsets are ours.
    alignments = [min(field.base.itemsize, 8) for field in fields.values()]
    offsets, end = [], 0
    for field, alignment in zip(fields.values(), alignments, strict=True):
        offsets.append(end + -end % alignment)
        end = offsets[-1] + field.itemsize
    layout = {"names": list(fields), "formats": list(fields.values()), "offsets": offsets}
    return np.dtype((np.record, layout | {"itemsize": end + -end % max(alignments)}))


def zeros(row: type[Row], length: int = 1) -> Array[Row]:
    return np.zeros(length, dtype_of(row))  # type: ignore[arg-type, return-value]


def packed(*instances: Row) -> Array[Row]:
    """From instances of one dataclass."""
    return np.array([astuple(one) for one in instances], dtype_of(type(instances[0])))  # type: ignore


def with_row(array: Value, row: int) -> Value:
    """The array, or a longer copy of it that has this row."""
    old: Any = array
    if row < len(old):
        return array
    grown = np.zeros((len(old) + row + 16, *old.shape[1:]), old.dtype)
    grown[: len(old)] = old
    return grown  # type: ignore[return-value]


class Column(Generic[Value]):
    """An attribute that stands for one field of its owner's `arrays.sequences`."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __get__(self, owner: Any, _: Any = None) -> Value:
        return owner.arrays.sequences[self._field]  # type: ignore[no-any-return]

    def __set__(self, owner: Any, value: Any) -> None:
        owner.arrays.sequences[self._field] = value


class Scalar(Generic[Value]):
    """An attribute that stands for one field of its owner's `arrays.batch`, which has one row."""

    def __set_name__(self, _: Any, name: str) -> None:
        self._field = name

    def __get__(self, owner: Any, _: Any = None) -> Value:
        return owner.arrays.batch[self._field].item()  # type: ignore[no-any-return]

    def __set__(self, owner: Any, value: Value) -> None:
        owner.arrays.batch[self._field] = value
