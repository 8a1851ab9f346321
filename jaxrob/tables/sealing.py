"""Data that can be handed to a fit, but not looked at.

If a function can fit sealed data and return the sealed fit, it has done nothing that depends on
their values. A study may then refit in a compiled batch, in place of calling it for each data set.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from jaxrob.tables.columns import TableLike


class _Looked(BaseException):
    """Not an Exception, so that a function's own handlers let it through."""


class _Sealed:
    """Any use but the choice of a column by its name ends the attempt."""

    def __init__(self, value: Any, is_fit: bool = False) -> None:
        self._value = value
        self._is_fit = is_fit

    def __getitem__(self, name: Any) -> _Sealed:
        if not isinstance(name, str) or name not in getattr(self._value, "columns", ()):
            raise _Looked
        return _Sealed(self._value[name])

    def __getattr__(self, name: str) -> Any:
        if self._is_fit and name == "with_sandwich":  # which refits keep
            return functools.partial(entry_point(type(self._value).with_sandwich), self)
        if hasattr(type(self._value), name):
            raise _Looked
        return self[name]

    def _refuse(self, *_: Any) -> NoReturn:
        raise _Looked

    __class__ = property(_refuse)  # type: ignore[assignment]


# Python looks these up on the class. Without them some would answer, and the others would raise an
# error that the function might handle.
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor"
_PROTOCOLS = (
    "len iter bool contains repr format setitem float index neg abs invert eq ne lt le gt ge"
)
for _name in [*_PROTOCOLS.split(), *(r + name for r in ("", "r") for name in _OPERATORS.split())]:
    setattr(_Sealed, f"__{_name}__", _Sealed._refuse)


def entry_point[**Arguments, Returned](
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    """Marks a function that fits data. Given sealed data, it opens them and seals its result."""

    @functools.wraps(function)
    def fit(*arguments: Any, **options: Any) -> Any:
        given = (arguments, options)
        opened = _opened(given)
        result = function(*opened[0], **opened[1])
        return result if opened is given else _Sealed(result, is_fit=True)

    return fit


def plain_fit(function: Callable[[Any], Any], data: TableLike) -> Any:
    """The fit ``function(data)``, if the function only hands the data on; otherwise None."""
    try:
        result = function(_sealed(data))
    except _Looked, Exception:  # a real fault will show when it is given the real data
        return None
    return result._value if type(result) is _Sealed and result._is_fit else None


def is_container(data: TableLike) -> bool:
    """Whether it is a dict, a tuple or a list of arrays."""
    if type(data) is list:  # which may be a column of millions
        return bool(data) and (
            type(data[0]) in (_Sealed, list, tuple, dict) or np.ndim(data[0]) > 0
        )
    return type(data) in (dict, tuple)


def _sealed(data: TableLike) -> Any:
    if not is_container(data):
        return _Sealed(data)
    if isinstance(data, dict):
        return {name: _sealed(value) for name, value in data.items()}
    return type(data)(map(_sealed, data))


def _opened(given: Any) -> Any:
    """The very same object, if nothing in it is sealed."""
    if type(given) is _Sealed:
        return given._value
    if not is_container(given):
        return given
    items = list(given.values() if type(given) is dict else given)
    opened = [_opened(item) for item in items]
    if all(new is old for new, old in zip(opened, items, strict=True)):
        return given
    return dict(zip(given, opened, strict=True)) if type(given) is dict else type(given)(opened)
