"""Making torch.compile compile again when a written input lies elsewhere in memory, in a way that matters.

Dynamo's own guards check neither which inputs share a storage nor where they lie in it. Yet compiled code depends on
both. It makes inputs that overlap anew from their base, at the offsets that it was traced with, and takes all others to
be apart. And under CUDA graphs it writes to a copy of an input that has lost its alignment, and drops that copy.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatefulSymbolicContext

import geru
from geru_torch import _private

try:
    from torch._C import _has_storage
    from torch._C._dynamo.guards import compute_overlapping_tensors
    from torch._dynamo.guards import _get_closure_vars, install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._prims_common import is_non_overlapping_and_dense_or_false
except ImportError:
    _private.unsupported()

#: Inductor copies a GPU input whose address, in bytes, has ceased to be a multiple of this.
_ALIGNMENT = 16


def guard_inputs(outputs: Sequence[Tensor]) -> None:
    """Called with the fake outputs of each call. The guard waits for the graph's end, when all inputs are known."""
    try:
        graph: Any = InstructionTranslator.current_tx().output
    except AttributeError:  # the fake tensors are not Dynamo's
        return
    torch.autograd.graph.increment_version(outputs)  # in inference mode, nothing else does
    if not graph.export and _finish not in graph.register_finalizer_fns:
        graph.add_graph_finalizer(_finish)


def _finish(module: torch.fx.GraphModule) -> None:
    graph: Any = InstructionTranslator.current_tx().output
    inputs = _fake_inputs(graph)
    fakes = list(inputs.values())
    written = [k for k, fake in enumerate(fakes) if fake._version > 0]
    if not written:
        return
    tensors_in = eval(f"lambda L: [{', '.join(inputs)}]", {**_get_closure_vars(), "G": graph.global_scope})
    tensors = tensors_in(graph.local_scope)
    for k in written:
        _check_cuda_graphs_can_write(tensors[k], graph.compiler_fn)
    for k in _overlapping(tensors, written):
        _check_base(tensors[k]._base)
        _make_static(fakes[k], tensors[k], graph.tracing_context.tensor_to_context)
    traced = _placement(tensors, written)

    def holds(frame: Any) -> bool:
        return _placement(tensors_in(frame), written) == traced

    def add_guard(builder: Any, guard: Any) -> None:
        reason = "geru: a written input has changed its alignment, or how it overlaps other inputs"
        builder.guard_manager.root.add_epilogue_lambda_guard(holds, [reason], None)

    install_guard(GlobalStateSource().make_guard(add_guard))
    # The caches on disk know a graph by its code, so the placement goes into that, in a node that does nothing.
    with module.graph.inserting_before(module.graph.output_node()):
        module.graph.call_function(operator.truth, (repr(traced),))
    module.recompile()


def _fake_inputs(graph: Any) -> dict[str, Tensor]:
    """By the expression that finds each in the frame's locals, L, and globals, G. Dynamo tracks their bases too."""
    fakes = {v.source.name: v.fake for v in graph.tracked_fakes if isinstance(v.fake, Tensor) and _has_storage(v.fake)}
    bases = {f"{name}._base" for name in fakes}
    return {name: fake for name, fake in fakes.items() if name not in bases}


def _placement(tensors: list[Tensor], written: list[int]) -> list[Hashable]:
    """What compiled code takes for granted about the memory of the written inputs."""
    facts: list[Hashable] = [_alignment(tensors[k]) for k in written]
    for k, first in _overlapping(tensors, written).items():
        facts.append((k, first, _layout(tensors[k]), _layout(tensors[k]._base)))
    return facts


def _overlapping(tensors: list[Tensor], written: list[int]) -> dict[int, int]:
    """The inputs that torch makes anew from a base, each with the first input in the same storage."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    if len(set(storages)) == len(storages):
        return {}
    sharing = defaultdict(list)
    for k, storage in enumerate(storages):
        sharing[storage].append(k)
    found: dict[int, int] = {}
    for storage in dict.fromkeys(storages[k] for k in written):
        group = sharing[storage]
        if compute_overlapping_tensors([tensors[k] for k in group], symbolic=False):
            found |= dict.fromkeys(group, group[0])
    return found


def _layout(tensor: Tensor | None) -> tuple[int | torch.SymInt, ...]:
    if tensor is None:
        return ()
    return tensor.untyped_storage().nbytes(), tensor.storage_offset(), *tensor.shape, *tensor.stride()


def _make_static(fake: Tensor, tensor: Tensor, contexts: Any) -> None:
    """The guard fixes its layout anyway, and torch often fails to compile overlapping inputs with symbolic ones."""
    for number in _layout(fake):
        int(number)
    contexts[tensor] = _without_symbols(contexts[tensor])


def _without_symbols(context: Any) -> Any:
    """The compiler makes fake inputs of its own, and a context tells it which of their sizes are symbols."""
    return context and StatefulSymbolicContext(
        dynamic_sizes=[DimDynamic.STATIC] * len(context.dynamic_sizes),
        tensor_source=context.tensor_source,
        view_base_context=_without_symbols(context.view_base_context),
    )


def _check_base(base: Tensor | None) -> None:
    """After a write, torch would look for the views at their old places in a new, dense base."""
    if base is not None and (base.storage_offset() or not is_non_overlapping_and_dense_or_false(base)):
        raise geru.Error(
            "torch cannot compile a write to inputs that overlap inside a detached part of a larger tensor; "
            "pass one tensor, and make the views inside the function"
        )


def _alignment(tensor: Tensor) -> tuple[bool, bool]:
    """Whether its storage is aligned, and whether it is, as far as Inductor cares."""
    if tensor.is_cpu or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return True, True
    return tensor.untyped_storage().data_ptr() % _ALIGNMENT == 0, tensor.data_ptr() % _ALIGNMENT == 0


def _check_cuda_graphs_can_write(tensor: Tensor, compiler: Any) -> None:
    """Inductor judges alignment by the offset alone, so compiling again is no help if the storage is misaligned."""
    storage_is_aligned, _ = _alignment(tensor)
    if storage_is_aligned or not hasattr(compiler, "get_compiler_config"):
        return
    if compiler.get_compiler_config().get("triton.cudagraphs"):
        raise geru.Error(
            f"the storage of a written input does not start on a {_ALIGNMENT}-byte boundary, so CUDA graphs would lose "
            "the write; import the whole array into torch and slice it there, or compile without CUDA graphs"
        )
