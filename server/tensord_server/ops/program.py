"""Runs an expression: its operations in order, each temporary freed after its last use."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensord.errors import InvalidArgument
from tensord_server.memory.pool import Scope
from tensord_server.ops import gpus
from tensord_server.ops.registry import Operation
from tensord_server.ops.workspace import Workspace
from tensord_server.tensors.incoming import Incoming, receive
from tensord_server.tensors.tensor import Tensor, on_holder


class Stored(NamedTuple):
    """An argument: the tensor of this name."""

    name: str


class Result(NamedTuple):
    """An argument: the result of an earlier step."""

    step: int


class Constant(NamedTuple):
    """An argument: one of the program's arrays."""

    position: int


@dataclass(slots=True)
class Program:
    """An argument is one of the references above, a plain Python value, or a list of these."""

    steps: list[tuple[Operation, list[Any]]]
    arrays: Sequence[Incoming | Tensor]
    results: list[Any]

    def names(self) -> list[str]:
        """The stored tensors that it reads."""
        arguments = [*(a for _, step in self.steps for a in step), *self.results]
        return list({leaf.name: None for leaf in _leaves(arguments) if isinstance(leaf, Stored)})


def _leaves(arguments: Sequence[Any]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from argument
        else:
            yield argument


def _tensors(value: object) -> Sequence[Tensor]:
    return (value,) if isinstance(value, Tensor) else value if isinstance(value, tuple) else ()


class Evaluation:
    def __init__(self, program: Program, scope: Scope, stored: Mapping[str, Tensor]) -> None:
        self._program = program
        self._scope = scope
        self._stored = stored
        self._values: dict[int, Any] = {}

    def run(self) -> None:
        """Runs the steps. What the results refer to stays in the scope."""
        uses = [*(arguments for _, arguments in self._program.steps), self._program.results]
        last_use = {
            leaf.step: number
            for number, arguments in enumerate(uses)
            for leaf in _leaves(arguments)
            if isinstance(leaf, Result)
        }
        for number, (operation, arguments) in enumerate(self._program.steps):
            self._scope.checkpoint()
            self._values[number] = self.call(operation, arguments)
            self._values = {n: v for n, v in self._values.items() if last_use.get(n, n) > number}
            live = [x for value in self._values.values() for x in _tensors(value)]
            self._scope.trim({x.holder for x in live})

    def results(self) -> list[Tensor]:
        results = [self._resolve(argument, "") for argument in self._program.results]
        if not results or not all(isinstance(result, Tensor) for result in results):
            raise InvalidArgument("an expression needs results that are tensors; see `pick`")
        return results

    def call(self, operation: Operation, arguments: Sequence[Any]) -> Any:
        """Runs one operation, on the place that its operands share."""
        placed = (leaf for leaf in _leaves(arguments) if isinstance(leaf, Stored | Result))
        places = sorted({x.place for leaf in placed for x in _tensors(self._resolve(leaf, ""))})
        if len(places) > 1:
            raise InvalidArgument(
                f"the operands are on {' and '.join(places)}; "
                f'bring them together with .to("{places[0]}")'
            )
        place = places[0] if places else self._scope.pool.place("").name
        resolved = [self._resolve(argument, place) for argument in arguments]
        return gpus.run(Workspace(self._scope, place), operation, resolved)

    def _resolve(self, argument: Any, place: str) -> Any:
        if isinstance(argument, list):
            return [self._resolve(item, place) for item in argument]
        if isinstance(argument, Stored):
            return self._stored[argument.name]
        if isinstance(argument, Result):
            return self._values[argument.step]
        if not isinstance(argument, Constant):
            return argument
        array = self._program.arrays[argument.position]
        if isinstance(array, Tensor):
            return array
        (holder,) = receive(self._scope, [array], [place], lambda _: None)
        return on_holder(array.dtype, array.shape, holder)
