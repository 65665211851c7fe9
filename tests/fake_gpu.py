"""A pytest plugin that gives a machine with no GPU a CUDA device, whose kernels are the CPU's.

PyTorch, Diffusers and Accelerate then take their CUDA paths, with CUDA's autocast, and reject what a GPU rejects, such
as `.numpy()`. The kernels also reject mixed devices. A GPU's speed, memory and rounding are not simulated.
"""

import ctypes
import warnings
from functools import partial
from graphlib import TopologicalSorter

import torch
from torch.autograd.graph import get_gradient_edge

_library = torch.library.Library("aten", "IMPL")
_CPU, _DLPACK_CUDA = torch.device("cpu"), 2
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_CROSS_DEVICE_OPS, _INDEXING_OPS = {"copy_", "_to_copy"}, {"index", "index_put_", "_index_put_impl_"}
_ACCUMULATING_OPS = {"mm", "bmm", "addmm", "convolution", "convolution_backward"}
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _map_values(function, value):
    """Map over an operator's arguments or results. `tree_map` would take longer than most kernels."""
    if isinstance(value, list | tuple):
        return type(value)([_map_values(function, item) for item in value])
    return function(value)


def _copy_flags(source, target):
    if source.is_conj() or source.is_neg():
        torch._C._set_conj(target, source.is_conj()), torch._C._set_neg(target, source.is_neg())
    return target


def _view_on_gpu(tensor):
    """Return a CUDA tensor with the memory and the layout of the CPU tensor `tensor`."""
    layout, storage = (tensor.shape, tensor.stride(), tensor.storage_offset()), tensor.untyped_storage()
    # A view of a CUDA tensor is dispatched to Python, so it is avoided where DLPack can describe the layout.
    is_dense = tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
    exported = torch.empty(0, dtype=tensor.dtype).set_(storage, *((0, *layout[:2]) if is_dense else ()))
    capsule = torch._C._to_dlpack(exported)
    (ctypes.c_int32 * 4).from_address(_get_capsule_pointer(capsule, b"dltensor"))[2:] = _DLPACK_CUDA, 0
    result = torch._C._from_dlpack(capsule)
    return _copy_flags(tensor, result if is_dense and result.stride() == layout[1] else result.as_strided(*layout))


def _view_on_host(tensor):
    """Invert `_view_on_gpu`. The result does not own its memory, so it must not outlive `tensor`."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _copy_flags(tensor, view)


def _run_kernel(name, op, /, *args, **kwargs):
    """Run `op` on CPU views of the arguments, with the restrictions that CUDA has for the operator `name`."""
    origins = {}
    if name == "_upsample_bicubic2d_aa" and max(a / b for a, b in zip(args[0].shape[2:], args[1], strict=True)) > 47:
        raise RuntimeError("Please reduce the scale factor. Too much shared memory required")

    def convert_argument(value):
        if not isinstance(value, torch.Tensor):
            if type(value) is torch.Generator:
                raise RuntimeError(f"{name}: expected a 'cuda' device type for generator but found 'cpu'")
            return _CPU if type(value) is torch.device else value
        if value.is_cpu and value.ndim and name not in _CROSS_DEVICE_OPS:
            is_index = name in _INDEXING_OPS and any(value is index for index in args[1])
            if not is_index:
                raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")
        origins[id(host := _view_on_host(value) if value.is_cuda else value)] = value
        return host

    def convert_result(result):
        if not isinstance(result, torch.Tensor):
            return result
        if (origin := origins.get(id(result))) is None:
            return _view_on_gpu(result)
        if origin.is_cuda and origin.shape != result.shape:  # an `out=` that had to grow
            origin.set_(_view_on_gpu(result))
        return origin

    host_args = _map_values(convert_argument, args)
    host_kwargs = {key: _map_values(convert_argument, value) for key, value in kwargs.items()}
    return _map_values(convert_result, op(*host_args, **host_kwargs))


def _cast_tensors(values, dtype):
    return _map_values(lambda value: value.to(dtype) if isinstance(value, torch.Tensor) else value, values)


def _accumulate_in_float32(op, *args, **kwargs):
    """Accumulate as a GPU does. The CPU's own 16-bit products are also very slow."""
    dtypes = {value.dtype for value in args if isinstance(value, torch.Tensor)}
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        return op(*args, **kwargs)
    return _cast_tensors(op(*_cast_tensors(args, torch.float32), **kwargs), *dtypes)


def _resize(tensor, size, memory_format=None):
    return tensor if list(tensor.shape) == list(size) else tensor.set_(tensor.new_empty(size))


def _softmax(x, dim, half_to_float):
    return _run_kernel("_softmax", torch.ops.aten._softmax.default, x.float() if half_to_float else x, dim, False)


def _softmax_backward(gradient, output, dim, dtype):
    op = torch.ops.aten._softmax_backward_data.default
    return _run_kernel("_softmax_backward_data", op, gradient, output, dim, output.dtype).to(dtype)


def _get_edge(tensor):
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _run_backward(outputs, root_gradients, keep_graph, create_graph, inputs, allow_unreachable, accumulate_grad, **_):
    """Replace autograd's engine, which requests streams from the driver. The graph nodes are unchanged."""
    roots, input_edges = list(map(_get_edge, outputs)), list(map(_get_edge, inputs))
    gradients, successors, stack = dict(zip(roots, root_gradients, strict=True)), {}, [node for node, _ in roots]
    while stack:
        if (node := stack.pop()) not in successors:
            successors[node] = [successor for successor, _ in node.next_functions if successor]
            stack += successors[node]
    with torch.no_grad():
        for node in reversed(list(TopologicalSorter(successors).static_order())):
            if hasattr(node, "variable") and not accumulate_grad:
                continue
            output_gradients = [gradients.get((node, index)) for index in range(len(node._input_metadata))]
            results = getattr(node, "apply", node)(*output_gradients)
            for edge, gradient in zip(
                node.next_functions, results if isinstance(results, tuple) else [results], strict=False
            ):
                if edge[0] and gradient is not None:
                    reference = edge[0]._input_metadata[edge[1]]
                    gradient = gradient.sum_to_size(reference.shape).to(reference.dtype)
                    gradients[edge] = gradients[edge] + gradient if edge in gradients else gradient
    return tuple(map(gradients.get, input_edges))


def _replace_kernels():
    overrides = {"resize_": _resize, "_fused_sdp_choice": lambda *_, **__: 0, "_softmax": _softmax}
    overrides["_softmax_backward_data"] = _softmax_backward
    overrides["cudnn_grid_sampler"] = lambda x, grid: torch.grid_sampler_2d(x, grid, 0, 0, True)
    # Python's `remainder.Tensor` rejects the scalar that `tensor % 1.0` passes.
    overrides["remainder"] = lambda x, divisor: x - divisor * torch.div(x, divisor, rounding_mode="floor")
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if name.startswith("aten::") and (
            has_kernel("CPU") or has_kernel("CUDA") or packet.startswith(("convolution", "copy_"))
        ):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            touches_no_data = op.is_view or packet in ("set_", "is_set_to")
            host_op = partial(_accumulate_in_float32, op) if packet in _ACCUMULATING_OPS and not overload else op
            kernel = partial(op.redispatch, _ON_CPU) if touches_no_data else partial(_run_kernel, packet, host_op)
            _library.impl(op, overrides.get(packet, kernel), "CUDA")


# This runs on import, because other libraries check for a GPU when they are imported.
if not torch.cuda.is_available():
    with warnings.catch_warnings(action="ignore"):
        _replace_kernels()
    torch._C._ensureCUDADeviceGuardSet()
    torch.autograd._engine_run_backward = _run_backward
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.cuda._lazy_init = lambda: None
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.device_count = lambda: 1
    torch.cuda.is_bf16_supported = lambda including_emulation=True: True
