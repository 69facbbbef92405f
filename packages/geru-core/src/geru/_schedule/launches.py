"""Launches that are made of other launches."""

from collections.abc import Mapping, Sequence
from typing import Any

from geru._base.interrupts import uninterrupted
from geru._protocol.backend import Launch


def one_after_another(launches: list[Launch]) -> Launch:
    def launch_all(*arguments: Any) -> None:
        for launch in launches:
            launch(*arguments)

    return launches[0] if len(launches) == 1 else uninterrupted(launch_all)


def moved(launch: Launch, origins: tuple[int, ...]) -> Launch:
    """The launch, with each operand's origin, in bytes, added to its address."""

    def launch_moved(stream: int, *operands: Any) -> None:
        launch(stream, *(value + origin if origin else value for value, origin in zip(operands, origins, strict=True)))

    return launch_moved if any(origins) else launch


def picking(launch: Launch, positions: Sequence[int]) -> Launch:
    """A launch that takes all the arguments, and passes on only those at the positions."""
    return lambda stream, *arguments: launch(stream, *[arguments[k] for k in positions])


def in_workspace(launch: Launch, offsets: Mapping[int, int]) -> Launch:
    """A launch that takes a workspace last. At each position in `offsets`, it passes on an address in the workspace.

    Positions past the last operand must come in their order.
    """

    def launch_in_workspace(stream: int, *arguments: Any) -> None:
        *operands, workspace = arguments
        for position, offset in offsets.items():
            operands[position : position + 1] = [workspace + offset]
        launch(stream, *operands)

    return launch_in_workspace


def workspace_last(launch: Launch, position: int) -> Launch:
    """Move the workspace from `position`, before the numbers that core adds, to the end of the arguments."""
    return lambda stream, *given: launch(stream, *given[:position], *given[position + 1 :], given[position])


def with_length(launch: Launch, length: float) -> Launch:
    return lambda *arguments: launch(*arguments, length)


def in_parts(launch: Launch, positions: list[int]) -> Launch:
    """Pass complex numbers to a kernel as real parts, and append the imaginary parts of those at the positions.

    An address is an int, whose real part is itself.
    """

    def alpha_and_beta(stream: int, a: int, x: int, y: int, alpha: Any, beta: Any, *rest: Any) -> None:
        launch(stream, a, x, y, alpha.real, beta.real, *rest, float(alpha.imag), float(beta.imag))

    def every_number(stream: int, *operands: Any) -> None:
        launch(stream, *[value.real for value in operands], *[float(operands[k].imag) for k in positions])

    return alpha_and_beta if len(positions) == 2 else every_number  # the first is quicker
