"""Which families can run a problem, and how the arguments of a backend's launch reach their kernels.

Each family is a module with `candidates(job)`, its configs with the best guess first, and `launches(job, config)`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from geru._base.positions import BETA, OUT, A, X
from geru._base.symbolic import computed
from geru._base.types import real_of
from geru._ir.lowering import SEVERAL, imaginary_parts
from geru._ir.program import Program, inputs_of, only_copy
from geru._kernels import buffer, chunk, ger, rank_k, recurrent
from geru._kernels.job import Job, KernelConfig, KernelLaunch
from geru._kernels.space import Space, Tensor, Workspace
from geru._kernels.specs import DeviceInfo
from geru._ops.buffer import OnBuffer
from geru._ops.problem import Problem, as_stored
from geru._ops.recipe import lined_up, lower, parse
from geru._protocol.backend import Config

FAMILIES = {"ger": ger, "recurrent": recurrent, "rank_k": rank_k, "chunk": chunk, "buffer": buffer}
#: Copying a strided vector moves it twice more, which pays only if the call uses each element this often.
LEAST_USES = 8

_real, _imag = operator.attrgetter("real"), operator.attrgetter("imag")


class Schedule:
    """The ways to run one problem on one device."""

    def __init__(self, problem: Problem, device: DeviceInfo, supports: Callable[[Config], bool]) -> None:
        parsed, described = parse(problem.recipe), as_stored(problem)
        program = lower(problem.recipe, described)
        job = Job(
            problem=problem,
            device=device,
            supports=supports,
            space=_space_of(problem, program),
            real=real_of(problem.a.dtype),
            program=program,
            out=OUT if parsed.writes_matrix and not parsed.has_tokens else None,
            row_outputs=parsed.row_outputs,
            index=parsed.index,
            store=parsed.store,
        )
        if not (problem.beta or parsed.has_tokens):  # a zero on the host saves reading `a`
            job = replace(job, scaled_by=(BETA, len(problem.operands) + 1)[: 1 + problem.a.is_complex])

        families: list[ModuleType]
        self._copies: list[KernelLaunch] = []
        if isinstance(parsed.operation, OnBuffer):
            families = [buffer]
        elif parsed.operation.batch_invariant:
            families = [chunk, recurrent] if parsed.has_tokens else [recurrent]
        elif described[X].depth == SEVERAL:
            families = [rank_k]
        else:
            families = [recurrent if program.reductions else ger]
            job, self._copies = _with_vectors_copied(job)
        self._job = job
        found: list[KernelConfig] = [config for family in families for config in family.candidates(self._new_job())]
        self._candidates = [config for config in found if supports(config.as_config())]

    @property
    def configs(self) -> list[Config]:
        """Those that the backend supports, with the best guess first."""
        return [config.as_config() for config in self._candidates]

    def launches(self, config: Config) -> tuple[list[KernelLaunch], int]:
        """The launches, in their order, and the bytes of their workspace."""
        job, own = self._new_job(), self._candidates[self.configs.index(config)]
        return self._copies + FAMILIES[own.family].launches(job, own), job.workspace.size

    def _new_job(self) -> Job:
        """With a workspace that holds nothing but the copies."""
        return replace(self._job, workspace=Workspace(self._job.workspace.size))


def _space_of(problem: Problem, program: Program) -> Space:
    """With the caller's axes. Lowering may add numbers after the operands: imaginary parts, or a row's length."""
    parameters, rank = parse(problem.recipe).parameters, len(problem.shape)

    def number(pick: Callable[[Sequence[Any]], Any]) -> Tensor:
        return Tensor(pick, (0,) * rank)

    def part(position: int, which: Callable[[Any], float]) -> Tensor:
        return number(lambda arguments: computed(which, arguments[position]))

    tensors = []
    for k, operand in enumerate(problem.operands):
        if operand:
            strides, is_empty = lined_up(parameters[k], operand.strides, rank, 0), 0 in operand.shape
            tensors.append(Tensor(operator.itemgetter(k), strides, operand.dtype, operand.misalignment, 0, is_empty))
        else:
            tensors.append(part(k, _real) if problem.a.is_complex else number(operator.itemgetter(k)))
    if problem.a.is_complex:
        tensors += [part(k, _imag) for k in imaginary_parts([not operand for operand in problem.operands])]
    elif len(tensors) in inputs_of(program.finish):
        tensors.append(number(lambda arguments: computed(float, problem.shape[-1])))
    return Space(problem.shape, tuple(tensors))


def _with_vectors_copied(job: Job) -> tuple[Job, list[KernelLaunch]]:
    """A large call first copies each vector that is strided along the matrix's finest axis, such as a column as `y`.

    Every block would otherwise gather it again, and fetch a whole sector of the cache for each element.
    """
    space, copies = job.space, []
    order = [axis for axis in space.finest_first(OUT) if space.shape[axis] > 1]
    for k in inputs_of(job.program.main) if order else ():
        source = space.tensors[k]
        shape = tuple(size if stride else 1 for size, stride in zip(space.shape, source.strides, strict=True))
        is_strided = k != A and abs(source.strides[order[0]]) > 2
        if is_strided and space.is_large and math.prod(space.shape) >= LEAST_USES * math.prod(shape):
            copy = job.workspace.allocate(shape, order, str(source.dtype))
            # A copy is an elementwise job with the vector for its matrix, and numbers where the others would be.
            unused = [Tensor(lambda arguments: 0.0, (0,) * len(shape))] * (OUT - 1)
            program, real = only_copy(1 + copy.is_complex), real_of(str(copy.dtype))
            copying = job.derived(Space(shape, (source, *unused, copy)), program, OUT, real=real)
            copies += ger.launches(copying, job.first_supported(ger.candidates(copying)))
            space = space.with_tensor(k, copy)
    return replace(job, space=space), copies
