import pytest
import torch

import geru


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["cute", "triton", "cupy"])
def kernel_backend(request):
    info = geru.backends()[request.param]
    if not info.available:
        pytest.skip(info.reason)
    torch.manual_seed(0)
    return request.param
