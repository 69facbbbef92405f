"""What the project's backends have in common, for any backend to build on.

A GPU backend subclasses `KernelBackend`, and writes a kernel for each family of `KernelSpec`. A backend made of array
operations hands `sweeper` a table of them. One with loops of its own takes their arithmetic from `program_of`.
"""

from geru._arrays.blocks import blocks
from geru._arrays.crossover import is_matmul_faster
from geru._arrays.memory import check_memory
from geru._arrays.sweep import sweep, sweeper
from geru._arrays.symmetric import split_alpha
from geru._ir.program import Program
from geru._ir.tape import Formula
from geru._kernels.recurrent import deferral_of
from geru._kernels.specs import (
    BufferSpec,
    ChunkSpec,
    Deferral,
    DeviceInfo,
    FactorSpec,
    GerSpec,
    KernelSpec,
    LaunchArgs,
    RankKSpec,
    RecurrentSpec,
    TensorSpec,
    Tile,
    Tokens,
)
from geru._ops.buffer import ACCEPT_AT, APPEND_AT, DRAFT, READ_AT, lane_strides
from geru._ops.problem import program_of
from geru.toolkit._backend import Kernel, KernelBackend, supports_pdl

__all__ = [
    "ACCEPT_AT",
    "APPEND_AT",
    "DRAFT",
    "READ_AT",
    "BufferSpec",
    "ChunkSpec",
    "Deferral",
    "DeviceInfo",
    "FactorSpec",
    "Formula",
    "GerSpec",
    "Kernel",
    "KernelBackend",
    "KernelSpec",
    "LaunchArgs",
    "Program",
    "RankKSpec",
    "RecurrentSpec",
    "TensorSpec",
    "Tile",
    "Tokens",
    "blocks",
    "check_memory",
    "deferral_of",
    "is_matmul_faster",
    "lane_strides",
    "program_of",
    "split_alpha",
    "supports_pdl",
    "sweep",
    "sweeper",
]
