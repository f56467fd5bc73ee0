"""The table of operations. To add one, write a function and decorate it.

An operation takes a `Workspace` and then its arguments as they came over the wire. Its annotations
are checked before it runs. It puts results in the workspace's memory, and tells the workspace of
any heap memory that a library takes in proportion to the data.
"""

import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from types import UnionType
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from tensord.errors import InvalidArgument, TensordError
from tensord_server.ops.workspace import Workspace
from tensord_server.tensors.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])


class Operation:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self._function = function
        self._parameters = list(inspect.signature(function).parameters.values())[1:]
        self._required = sum(p.default is p.empty for p in self._parameters)

    def checked(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments, and the defaults of those that are left off."""
        if not self._required <= len(arguments) <= len(self._parameters):
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise InvalidArgument(f"{self.name} takes ({names}), not {len(arguments)} arguments")
        for parameter, argument in zip(self._parameters, arguments, strict=False):
            if not _fits(argument, parameter.annotation):
                raise InvalidArgument(
                    f"{self.name} cannot take {_describe(argument)} as `{parameter.name}`"
                )
        return [
            *arguments,
            *(parameter.default for parameter in self._parameters[len(arguments) :]),
        ]

    def __call__(self, workspace: Workspace, arguments: Sequence[Any]) -> Any:
        arguments = self.checked(arguments)
        try:
            with np.errstate(all="ignore"):
                return self._function(workspace, *arguments)
        except TensordError:
            raise
        except (ValueError, TypeError, IndexError, OverflowError, pa.ArrowException) as error:
            # NumPy's and Arrow's own checks of shapes, dtypes and ranges.
            raise InvalidArgument(f"{self.name}: {error}") from error


class Registry:
    def __init__(self, what: str) -> None:
        self._what = what
        self._operations: dict[str, Operation] = {}

    def __call__(self, name: str) -> Callable[[F], F]:
        def register(function: F) -> F:
            self._operations[name] = Operation(name, function)
            return function

        return register

    def names(self) -> list[str]:
        return sorted(self._operations)

    def find(self, name: str) -> Operation:
        if name not in self._operations:
            known = ", ".join(self.names())
            raise InvalidArgument(f"there is no {self._what} {name!r:.80}; there are {known}")
        return self._operations[name]


operation = Registry("operation")
write = Registry("write")


def leaves(arguments: Sequence[Any]) -> Iterator[Any]:
    """Yields an operation's arguments, with the items of each list in its place."""
    for argument in arguments:
        yield from argument if isinstance(argument, list) else (argument,)


def _fits(value: object, annotation: Any) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is UnionType:
        return any(_fits(value, part) for part in parts)
    if origin is list:
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    # True is an int to Python, but not an axis, a length or an index.
    return isinstance(value, annotation) and not (annotation is int and isinstance(value, bool))


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor"
    if isinstance(value, list):
        return f"[{', '.join(_describe(item) for item in value[:8])}]"
    return f"{value!r:.80}"
