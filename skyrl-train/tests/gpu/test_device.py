"""What the other tests here rely on a GPU to refuse. On a real one, this shows that the pretend one is right to."""

import pytest
import torch

pytestmark = pytest.mark.gpu


def test_it_refuses_tensors_from_two_devices():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    assert (torch.ones(2, device="cuda")[torch.tensor([0])] + torch.tensor(1.0)).tolist() == [2]


def test_it_refuses_an_operator_of_the_cpu():
    with pytest.raises(NotImplementedError, match="CUDA"):
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*[torch.ones(1, 1, 2, 8, device="cuda")] * 3)


def test_numpy_cannot_read_it():
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(2, device="cuda").numpy()


def test_it_counts_the_memory_of_living_tensors():
    before = torch.cuda.memory_allocated()
    half = torch.ones(2**20, device="cuda")[: 2**19]
    assert torch.cuda.memory_allocated() - before == 2**22
    del half
    assert torch.cuda.memory_allocated() == before


def test_moving_a_model_keeps_its_weights_tied():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    assert model.to("cuda")[1].weight is model[0].weight and model[0].weight.is_cuda
