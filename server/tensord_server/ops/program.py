"""Runs an expression: its operations in order, each temporary freed after its last use."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensord.errors import InvalidArgument
from tensord_server.memory.pool import Scope
from tensord_server.ops import blockwise, gpus
from tensord_server.ops.blockwise import Deferred
from tensord_server.ops.folds import fold
from tensord_server.ops.registry import Operation, leaves
from tensord_server.ops.workspace import Workspace
from tensord_server.tensors.geometry import BasicIndex
from tensord_server.tensors.incoming import Incoming, receive
from tensord_server.tensors.tensor import Tensor, on_holder

_BASIC = int, slice, type(Ellipsis), type(None)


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
        return list({leaf.name: None for leaf in leaves(arguments) if isinstance(leaf, Stored)})

    def only_indexes(self) -> dict[str, Sequence[BasicIndex]]:
        """Returns the stored tensors whose one use is a basic index, each with that index."""
        arguments = [*(a for _, step in self.steps for a in step), *self.results]
        uses = Counter(leaf.name for leaf in leaves(arguments) if isinstance(leaf, Stored))
        return {
            step[0].name: step[1]
            for operation, step in self.steps
            if operation.name == "index" and list(map(type, step)) == [Stored, list]
            if uses[step[0].name] == 1 and all(type(item) in _BASIC for item in step[1])
        }

    def with_indexes(self, indexes: Mapping[str, Sequence[BasicIndex]]) -> "Program":
        """Returns the program with other indexes for some of the tensors of `only_indexes`."""
        steps = [
            (operation, [step[0], list(indexes[step[0].name])])
            if step and isinstance(step[0], Stored) and step[0].name in indexes
            else (operation, step)
            for operation, step in self.steps
        ]
        return Program(steps, self.arrays, self.results)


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
            for leaf in leaves(arguments)
            if isinstance(leaf, Result)
        }
        others = (args for op, args in self._program.steps if op.name not in blockwise.NAMES)
        needed_whole = {
            leaf.step
            for arguments in (*others, self._program.results)
            for leaf in leaves(arguments)
            if isinstance(leaf, Result)
        }
        for number, (operation, arguments) in enumerate(self._program.steps):
            self._scope.checkpoint()
            may_defer = number in last_use and number not in needed_whole
            may_defer = may_defer and operation.name != "topk"  # It has two results.
            self._values[number] = self.call(operation, arguments, may_defer=may_defer)
            self._values = {n: v for n, v in self._values.items() if last_use.get(n, n) > number}
            live = [x for value in self._values.values() for x in _tensors(value)]
            kept = (x.sources() if isinstance(x, Deferred) else (x,) for x in live)
            self._scope.trim({x.holder for some in kept for x in some})

    def results(self) -> list[Tensor]:
        results = [self._resolve(argument, "") for argument in self._program.results]
        if not results or not all(isinstance(result, Tensor) for result in results):
            raise InvalidArgument("an expression needs results that are tensors; see `pick`")
        return results

    def call(
        self, operation: Operation, arguments: Sequence[Any], *, may_defer: bool = False
    ) -> Any:
        """Runs one operation, on the place that its operands share."""
        placed = (leaf for leaf in leaves(arguments) if isinstance(leaf, Stored | Result))
        places = sorted({x.place for leaf in placed for x in _tensors(self._resolve(leaf, ""))})
        if len(places) > 1:
            raise InvalidArgument(
                f"the operands are on {' and '.join(places)}; "
                f'bring them together with .to("{places[0]}")'
            )
        place = places[0] if places else self._scope.pool.place("").name
        resolved = [self._resolve(argument, place) for argument in arguments]
        work = Workspace(self._scope, place)
        has_deferred = any(isinstance(x, Deferred) for x in leaves(resolved))
        if operation.name in blockwise.NAMES and (may_defer or has_deferred):
            resolved = operation.checked(resolved)
            if (recipe := blockwise.by_rows(work, operation, resolved)) is not None:
                if may_defer and recipe.nbytes > blockwise.block_bytes(work):
                    return recipe
                if has_deferred:
                    return blockwise.whole(work, recipe)
            elif operation.name in blockwise.REDUCTIONS and has_deferred:  # noqa: SIM102
                if (total := fold(work, operation.name, resolved)) is not None:
                    return total
            resolved = blockwise.all_whole(work, resolved)
        return gpus.run(work, operation, resolved)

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
