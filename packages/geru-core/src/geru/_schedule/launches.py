"""Launches that are made of other launches."""

from typing import Any

from geru._protocol.backend import Launch


def one_after_another(launches: list[Launch]) -> Launch:
    def launch_all(*arguments: Any) -> None:
        for launch in launches:
            launch(*arguments)

    return launches[0] if len(launches) == 1 else launch_all


def moved(launch: Launch, origins: tuple[int, ...]) -> Launch:
    """With so many bytes added to each argument."""

    def launch_moved(stream: int, *operands: Any) -> None:
        launch(stream, *(value + origin if origin else value for value, origin in zip(operands, origins, strict=True)))

    return launch_moved if any(origins) else launch


def in_parts(launch: Launch, positions: list[int]) -> Launch:
    """A kernel's numbers are real. An address is an int, whose real part is itself."""

    def alpha_and_beta(stream: int, a: int, x: int, y: int, alpha: Any, beta: Any, *rest: Any) -> None:
        launch(stream, a, x, y, alpha.real, beta.real, *rest, float(alpha.imag), float(beta.imag))

    def every_number(stream: int, *operands: Any) -> None:
        launch(stream, *[value.real for value in operands], *[float(operands[k].imag) for k in positions])

    return alpha_and_beta if len(positions) == 2 else every_number  # the first is quicker
