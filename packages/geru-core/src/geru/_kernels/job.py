"""What a family of kernels is given, and what it gives back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from geru._base.positions import A
from geru._ir.program import Program
from geru._kernels.space import Space, Tensor, Workspace
from geru._kernels.specs import DeviceInfo, KernelSpec, LaunchArgs, TensorSpec
from geru._ops.engine_slots import null_slot_of
from geru._ops.problem import Problem
from geru._ops.recipe import parse
from geru._protocol.backend import Config

#: The threads, and the rows for each, that tuning tries in `ger` and in `recurrent`.
TUNED_BLOCKS = ((256, 2), (128, 2), (128, 4), (256, 4), (64, 4), (128, 8))


@dataclass(frozen=True)
class KernelConfig:
    """What tuning varies. Each family has a few fields of its own, and none of them depends on the sizes."""

    family: ClassVar[str]

    def as_config(self) -> Config:
        """As a plan shows it, and as tuning stores it."""
        return {"family": self.family, **asdict(self)}


C = TypeVar("C", bound=KernelConfig)


class KernelLaunch(NamedTuple):
    spec: KernelSpec
    args: LaunchArgs
    tensors: Sequence[Tensor]


@dataclass(frozen=True, kw_only=True)
class Job:
    """One pass over a matrix. Most calls are one job, and a family may derive others from it."""

    problem: Problem
    device: DeviceInfo
    #: Whether the backend's kernels can have that config.
    supports: Callable[[Config], bool]
    workspace: Workspace = field(default_factory=Workspace)
    space: Space
    #: These are the fields of `KernelSpec`, `RecurrentSpec` and `TensorSpec`.
    real: str
    program: Program
    out: int | None
    row_outputs: tuple[int, ...] = ()
    index: int | None = None
    store: int | None = None
    scaled_by: tuple[int, ...] = ()
    #: Whether the index picks the slots of the matrices. If not, it only tells which entries are padding.
    is_pooled: bool = True

    def derived(self, space: Space, program: Program, out: int | None, **fields: Any) -> "Job":
        """Another job of the same call, with no index and no row outputs unless they are given."""
        shared = {name: getattr(self, name) for name in ("problem", "device", "supports", "workspace", "real")}
        return Job(space=space, program=program, out=out, **shared | fields)

    def first_supported(self, candidates: Iterable[C]) -> C:
        return next(config for config in candidates if self.supports(config.as_config()))

    def spec_fields(self, tensors: Sequence[TensorSpec]) -> dict[str, Any]:
        """The fields of a `KernelSpec` that all families fill in alike."""
        tensors = replace(tensors[A], scaled_by=self.scaled_by), *tensors[A + 1 :]
        fields = {"rank": len(self.space.shape), "null_slot": null_slot_of(parse(self.problem.recipe).parts)}
        return fields | {"real": self.real, "program": self.program, "tensors": tensors, "out": self.out}
