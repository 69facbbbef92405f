"""The private parts of torch that geru uses. Each is tried once, and replaced by a public way if it has changed.

The public ways build Python objects, at up to several microseconds a call.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def if_it_works(private: Callable[[], Any], test: Callable[[Any], object], public: Any) -> Any:
    try:
        found = private()
        if test(found):
            return found
    except Exception as error:
        logging.getLogger("geru").info("torch %s has changed, so geru takes a slower way: %r", torch.__version__, error)
    return public


def _bumps_versions(function: Callable[[Sequence[Tensor]], None]) -> bool:
    with torch.inference_mode(False):
        tensor = torch.empty(0, device="cpu")
        function((tensor,))
    return tensor._version == 1


def _guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _tells_tensors_apart(guard: Any) -> bool:
    tensor = torch.empty(2, 2, dtype=torch.complex64, device="cpu")
    check = guard([tensor])
    return check(tensor) and not any(
        map(check, (tensor.T, tensor[:1], tensor.conj(), tensor.to(torch.complex128), None))
    )


def _dispatch_state() -> Hashable:
    return torch._C._dispatch_tls_local_include_set().raw_repr(), torch._C._dispatch_tls_local_exclude_set().raw_repr()


def _public_stream(ordinal: int) -> int:
    return torch.cuda.current_stream(ordinal).cuda_stream


def gpu_functions() -> dict[str, Callable[..., int]]:
    """Trying these starts CUDA, so ask only when there is a tensor on a GPU."""
    ordinal = torch.cuda.current_device()
    return {
        "current_device": if_it_works(
            lambda: torch._C._cuda_getDevice, lambda f: f() == ordinal, torch.cuda.current_device
        ),
        "stream": if_it_works(
            lambda: torch._C._cuda_getCurrentRawStream, lambda f: f(ordinal) == _public_stream(ordinal), _public_stream
        ),
    }


increment_versions: Any = if_it_works(
    lambda: torch._C._increment_version, _bumps_versions, torch.autograd.graph.increment_version
)
#: Makes Dynamo's check of class, type, device, shape, strides, requires_grad and dispatch keys. Or it is None.
guard = if_it_works(lambda: _guard, lambda f: _tells_tensors_apart(f) and _dispatch_state(), None)
#: The thread's dispatch keys, which autocast and the like change. A guard fails under other ones.
dispatch_state = _dispatch_state if guard else tuple
#: Its `_current_level` is negative outside forward-mode autograd. The stand-in claims to be inside, which is safe.
dual_levels: Any = if_it_works(
    lambda: forward_ad, lambda module: isinstance(module._current_level, int), SimpleNamespace(_current_level=0)
)
