"""What a test here needs: a CUDA device, which may be the pretend one. Those that take `device` run on the CPU too."""

import pretend_cuda
import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("real_gpu") and pretend_cuda.is_on():
        pytest.skip("needs a real GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="module")
def device(request):
    return torch.device(request.param)
