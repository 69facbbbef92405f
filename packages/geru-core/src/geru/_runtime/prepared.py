"""What is decided once for a kind of call, and the little that is left for each size.

Calls are of one kind if they have the same recipe, backend, device, types, strides and alignments.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from geru._base.interrupts import uninterrupted
from geru._base.positions import OUT, A, X
from geru._ops.operation import FRESH
from geru._ops.problem import GPU_KINDS, Problem
from geru._ops.recipe import Shape, parse
from geru._protocol.backend import Launch
from geru._runtime.choice import Choice
from geru._runtime.overlap import FAR_AWAY, Aliasing, Watch
from geru._runtime.registry import adapter_named
from geru._runtime.shortcut import Form, Shortcut, shortcut_maker
from geru._runtime.slots import fault_in_slots
from geru._runtime.validate import lends_its_type


def first_positions(operands: Sequence[Any]) -> tuple[int, ...]:
    """`Form.firsts`, for operands whose numbers are floats or complex."""
    seen: dict[int, int] = {}
    firsts = [k if isinstance(v, float | complex) else seen.setdefault(id(v), k) for k, v in enumerate(operands)]
    return (*firsts[:OUT], A if operands[OUT] is None else firsts[OUT], *firsts[OUT + 1 :])


class Kind:
    """Made from one call of the kind, of which it keeps no array."""

    def __init__(self, problem: Problem, choice: Choice, operands: Sequence[Any]) -> None:
        self.problem, self.choice, self.parsed = problem, choice, parse(problem.recipe)
        self.adapter, self.watch = adapter_named(problem.library), Watch(problem)
        firsts, on_gpu = first_positions(operands), problem.device.kind in GPU_KINDS
        given = [(k, o) for k, o in enumerate(problem.operands) if o and k == firsts[k] and operands[k] is not FRESH]
        #: The positions of the distinct arrays that the caller gives.
        self.given = [k for k, _ in given]
        #: Picks those arrays from a call's operands. There are always several, so it gives a tuple.
        self.arrays_among = operator.itemgetter(*self.given)
        self.form = Form(
            recipe=problem.recipe,
            firsts=firsts,
            in_place=operands[OUT] is None,
            arrays=tuple((k, operand.misalignment) for k, operand in given),
            numbers=tuple((k, type(operands[k])) for k, operand in enumerate(problem.operands) if not operand),
            fresh=tuple(k for k, value in enumerate(operands) if value is FRESH),
            result_like=lends_its_type(X in self.parsed.lazy.leaves, problem.a.is_complex),
            arithmetic=problem.arithmetic,
            pairs=self.watch.pairs,
            checks_slots=self.parsed.is_indexed and problem.device.kind == "cpu",
            by_address=choice.installed.backend.takes == "addresses",
            on_gpu=on_gpu,
            has_other_gpus=on_gpu and self.adapter.device_count() > 1,
        )
        self._makers: dict[bool, Callable[..., Shortcut]] = {}

    def at_its_own_size(self, operands: Sequence[Any]) -> "Prepared":
        problem, compiled = self.problem, self.choice.compiled
        shapes = [operand.shape if operand else None for operand in problem.operands]
        aliasing = Aliasing(self.watch, shapes)
        return Prepared(self, problem.shape, aliasing, compiled.launch, compiled.workspace, operands)

    def maker(self, has_workspace: bool) -> Callable[..., Shortcut]:
        if has_workspace not in self._makers:
            ordinal = self.problem.device.ordinal
            self._makers[has_workspace] = shortcut_maker(self.form, has_workspace, self.adapter, ordinal)
        return self._makers[has_workspace]


class Prepared:
    """A kind at one size: its launch, and its shortcut."""

    __slots__ = ("_aliasing", "_fault_in_slots", "_launch", "_result_shape", "_workspace", "kind", "shortcut")

    def __init__(
        self,
        kind: Kind,
        shape: Shape,
        aliasing: Aliasing,
        launch: Launch,
        workspace_bytes: int,
        operands: Sequence[Any],
    ) -> None:
        """`shape` is `(..., m, n)`."""
        self.kind, self._result_shape, self._aliasing = kind, shape[:-1], aliasing
        # A launch that takes arrays is Python code, which Ctrl-C could stop halfway.
        self._launch = launch if kind.form.by_address else uninterrupted(launch)
        self._fault_in_slots = None
        if kind.form.checks_slots:
            self._fault_in_slots = functools.partial(
                fault_in_slots, kind.parsed, kind.adapter, operands[A].shape[0], shape[0]
            )
        #: The size of the workspace, in elements of the matrix's type.
        self._workspace = workspace_bytes and -(-workspace_bytes // kind.problem.a.itemsize)
        self.shortcut = self.shortcut_with(kind.adapter.matcher(kind.arrays_among(operands)))

    def shortcut_with(self, matches: Callable[..., bool]) -> Shortcut:
        """A shortcut that takes the call if its distinct arrays pass this test."""
        make = self.kind.maker(self._workspace > 0)
        return make(matches, self._launch, self._aliasing, self._fault_in_slots, self._result_shape, self._workspace)

    def check(self, operands: Sequence[Any]) -> list[int]:
        """Raise if the arrays cannot be used. Returns the positions of the inputs that must be copied first."""
        kind, addresses = self.kind, {}
        for k in kind.given:
            if not kind.adapter.has_memory(operands[k]):
                name = kind.parsed.roles[k].name
                raise ValueError(f"{name} has no memory: its storage was freed or shrunk; restore it first")
            addresses[k] = kind.adapter.address(operands[k])
        clashes = self._aliasing.inputs_to_copy([addresses.get(first, FAR_AWAY) for first in kind.form.firsts])
        if self._fault_in_slots and (fault := self._fault_in_slots(operands)):
            raise ValueError(fault)
        return clashes

    def launch(self, operands: Sequence[Any]) -> Any:
        """The general way, which also changes device. No input may need a copy. Returns as a shortcut does."""
        kind, adapter, form, device = self.kind, self.kind.adapter, self.kind.form, self.kind.problem.device
        values = [operands[first] for first in form.firsts]
        for k in form.fresh:
            if form.result_like is None:
                values[k] = adapter.empty_of_type(values[A], self._result_shape, form.arithmetic)
            else:
                values[k] = adapter.empty(values[form.result_like], self._result_shape)
        outputs = [values[k] for k in kind.parsed.written]
        if self._workspace:
            values.append(adapter.empty(values[A], (self._workspace,), temporary=True))
        numbers = dict(form.numbers)
        arguments = [adapter.address(v) if form.by_address and k not in numbers else v for k, v in enumerate(values)]
        if form.by_address:  # first, so that Ctrl-C cannot leave a write unmarked
            adapter.mark_written(outputs)
        with adapter.on_device(device):
            self._launch(adapter.stream(device.ordinal) if form.on_gpu else 0, *arguments)
        return outputs[-1] if outputs else values[A]
