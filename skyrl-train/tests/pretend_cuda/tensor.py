"""Tensors that say they are on `cuda:0`, and operators that refuse what CUDA's refuse."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from pretend_cuda import graphs, memory

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
_WAIT = {aten._local_scalar_dense.default, aten.nonzero.default, aten.bincount.default, aten.masked_select.default}
# For arguments that only CUDA's kernels take.
_ON_THE_CPU = {
    aten._softmax.default: lambda x, dim, widens: aten._softmax(x.float() if widens else x, dim, False),
    aten._log_softmax.default: lambda x, dim, widens: aten._log_softmax(x.float() if widens else x, dim, False),
    aten.histc.default: lambda x, *args: aten.histc(x.double(), *args).to(x.dtype),
}
STAND_INS = {}  # for operators whose kernel is Triton's, by name


class CudaTensor(torch.Tensor):
    """`held` has its numbers.

    To count a large model's memory, move it here from the meta device. It is then weightless: it has a size and no
    numbers, as has all that is computed from it, and it reads as zeros.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=CUDA, **layout)
        tensor.held = held
        memory.count(held)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return CudaTensor(inner["held"])

    def __repr__(self):
        return f"CudaTensor({self.held!r})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.held.numpy(force=True)


class OnPretendDevice(TorchDispatchMode):
    """Also catches the operators that make a tensor on the device out of none."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


def _dispatch(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_device = [tensor for tensor in tensors if isinstance(tensor, CudaTensor)]
    target = kwargs.get("device") and torch.device(kwargs["device"]).type
    if operator is aten._has_compatible_shallow_copy_type.default and on_device:
        return len(on_device) == len(tensors)
    if _is_composite(operator):  # as in inference mode, where autograd has not taken it apart
        with OnPretendDevice():
            return operator._op_dk(_COMPOSITE, *args, **kwargs)
    if not on_device and target != "cuda":
        return operator(*args, **kwargs)
    if operator is torch.ops.prim.device.default:
        return CUDA
    _refuse_what_cuda_does(operator, args, kwargs, tensors, target)

    weightless = any(tensor.held.is_meta for tensor in on_device)
    held_args, held_kwargs = tree_map_only(CudaTensor, lambda tensor: tensor.held, (args, kwargs))
    if weightless and (target == "cpu" or operator is aten._local_scalar_dense.default):
        return operator(torch.zeros_like(held_args[0], device="cpu"), *args[1:], **kwargs)
    if weightless and operator._schema.is_mutable and not held_args[0].is_meta and torch.Tag.inplace in operator.tags:
        return args[0]
    if weightless:
        held_args, held_kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (held_args, held_kwargs))
    if target == "cuda":
        moved_from_meta = operator is aten._to_copy.default and args[0].is_meta
        held_kwargs["device"] = torch.device("meta" if weightless or moved_from_meta else "cpu")
    run = operator if weightless and operator.name() in STAND_INS else _on_the_cpu(operator)
    with torch._C._DisableAutocast():
        result = run(*held_args, **held_kwargs)
    graphs.record(operator, run, held_args, held_kwargs, result)

    if target in ("cpu", "meta") or operator is aten.copy_.default and not isinstance(args[0], CudaTensor):
        return result
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, args[0])
    changed = {id(tensor.held): tensor for tensor in on_device} if operator._schema.is_mutable else {}
    inference = tensors[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()

    def wrap(held):
        with torch.inference_mode(inference):
            return changed[id(held)] if id(held) in changed else CudaTensor(held)

    return tree_map_only(torch.Tensor, wrap, result)


def _on_the_cpu(operator):
    return _ON_THE_CPU.get(operator) or STAND_INS.get(operator.name(), operator)


@functools.cache
def _is_composite(operator):
    return operator.namespace == "aten" and operator.has_kernel_for_dispatch_key(_COMPOSITE)


def _refuse_what_cuda_does(operator, args, kwargs, tensors, target):
    on_host = [each for each in tensors if not isinstance(each, CudaTensor) and each.dim() > 0 and not each.is_meta]
    if operator in _TAKE_HOST_INDICES and isinstance(args[0], CudaTensor):
        on_host = [each for each in on_host if not any(each is index for index in args[1])]
    if on_host and target is None and operator is not aten.copy_.default:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {operator}")
    if graphs.is_capturing() and (on_host or target == "cpu" or operator in _WAIT):
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing, in {operator}")
    if kwargs.get("generator") is not None and kwargs["generator"].device.type == "cpu":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' in {operator}")
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CUDA"):
        raise NotImplementedError(f"Could not run {operator} with arguments from the 'CUDA' backend")
