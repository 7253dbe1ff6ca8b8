"""The pretend GPU's kernels, which are registered with torch's dispatcher where CUDA's would be.

Operations that torch builds from others, such as `to` and `zeros`, are left alone. They fall apart as they do on CUDA.
"""

import functools
import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch._prims_common import is_non_overlapping_and_dense_or_false

from dry import ledger, rules, shim
from dry.arguments import Call, tensors_in
from dry.costs import Cost, bytes_of, cost_of
from dry.cuda_only import STAND_INS

_LAUNCH_NOTHING = ("empty", "empty_strided", "resize_", "record_stream", "_local_scalar_dense", "is_set_to")
# The CPU builds these from other operations, where CUDA has kernels for them.
_ONE_KERNEL_ON_CUDA = ("copy_", "convolution", "convolution_backward", "_chunk_cat", "split_with_sizes_copy")
_LIBRARIES = []  # a library's kernels last as long as it does


def install(backing):
    """Register the kernels. `backing` is the device that does their work: "cpu", or "meta" to compute no values."""
    for operation in _operations_of("aten"):
        if kernel := _choose_kernel(operation):
            _register(operation, functools.partial(kernel, backing, operation))
    for operation in _operations_of("bitsandbytes"):
        if operation.name() in ("bitsandbytes::quantize_4bit", "bitsandbytes::dequantize_4bit"):
            _register(operation, functools.partial(_compute, backing, operation))
    for operation in _operations_of("c10d"):
        if _has_kernel(operation, "CUDA"):
            _register(operation, functools.partial(_collective, backing, operation))
    _teach_storages(backing)


def _choose_kernel(operation):
    name = operation.name().partition("::")[2].partition(".")[0]
    if name.startswith("_foreach") and not name.endswith(".out"):
        return _foreach
    if operation in STAND_INS or name in _ONE_KERNEL_ON_CUDA:
        return _compute
    if not _has_kernel(operation, "CPU"):
        return None
    if operation.is_view or name == "set_":
        return _change_metadata
    return _compute


def _compute(backing, operation, /, *args, **kwargs):
    """Check an operation, have the backing device do it, and note its cost."""
    call = Call(operation, args, kwargs)
    rules.check(call)
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device(backing)}
    on_host = {id(tensor) for tensor in call.tensors if not tensor.is_cuda}
    with _labelled(call.tensors, backing):
        if backing == "meta" and call.name == "_local_scalar_dense":
            return torch.ones((), dtype=args[0].dtype).item()
        if backing == "meta" and call.name == "copy_" and args[0].is_cpu:
            return args[0].fill_(1)
        result = _implementation(call)(*args, **kwargs)
    for tensor in tensors_in(result):
        if id(tensor) not in on_host:
            shim.label_tensor(tensor, "cuda")
    if call.name not in _LAUNCH_NOTHING:
        ledger.note(ledger.OPERATION, call.name, cost_of(call, result))
    return result


def _implementation(call):
    if call.has_number_for_tensor():  # another overload takes it
        return call.operation.overloadpacket
    return STAND_INS.get(call.operation, call.operation)


def _change_metadata(backing, operation, /, *args, **kwargs):
    """Views touch no memory, so the CPU's own kernel serves for any device."""
    return _call_kernel(operation, "CPU", args, kwargs)


def _foreach(backing, operation, /, *args, **kwargs):
    """CUDA batches only lists that are alike. It loops over others, with the kernel that all devices share."""
    if _can_batch(Call(operation, args, kwargs)):
        return _compute(backing, operation, *args, **kwargs)
    return _call_kernel(operation, "CompositeExplicitAutograd", args, kwargs)


def _can_batch(call):
    lists = [argument for argument in call.args if isinstance(argument, list) and tensors_in(argument)]
    if not all(tensor.is_cuda and is_non_overlapping_and_dense_or_false(tensor) for tensor in call.tensors):
        return False
    if any(len({(x.shape, _strides_that_matter(x)) for x in group}) > 1 for group in zip(*lists, strict=True)):
        return False
    if call.name == "_foreach_copy_":  # the only one that casts
        return all(len({tensor.dtype for tensor in tensors}) == 1 for tensors in lists)
    return len({tensor.dtype for tensor in tensors_in(lists)}) == 1


def _strides_that_matter(tensor):
    return tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _collective(backing, operation, /, *args, **kwargs):
    """Run a collective to its end, on the process group's CPU backend."""
    call = Call(operation, args, kwargs)
    rules.check(call)
    with _labelled(call.tensors, backing):
        result = operation(*args, **kwargs)
        *outputs, work = result if isinstance(result, tuple) else [result]
        if backing == "cpu":
            dist.Work.unbox(work).wait()
    ledger.note(ledger.COLLECTIVE, call.name.strip("_"), Cost(max(bytes_of([x]) for x in call.tensors)))
    return (*outputs, _finished_work()) if outputs else _finished_work()


def _finished_work():
    """The caller can't have gloo's own, which may copy its result anew each time that it is waited for."""
    future = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _teach_storages(backing):
    """Storages are resized (by FSDP) and cloned (by `deepcopy`) without passing through the dispatcher."""
    resize, clone = torch.UntypedStorage.resize_, torch.UntypedStorage.clone

    def resize_anywhere(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        shim.label_storage(storage, backing)
        resize(storage, size)
        shim.label_storage(storage, "cuda")
        return storage

    def clone_anywhere(storage):
        if storage.device.type != "cuda":
            return clone(storage)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize_anywhere, clone_anywhere


@contextmanager
def _labelled(tensors, backing):
    """Show CUDA tensors for what they are, while a kernel works on them below autograd."""
    on_device = [tensor for tensor in tensors if tensor.is_cuda]
    for tensor in on_device:
        shim.label_tensor(tensor, backing)
    try:
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
            yield
    finally:
        for tensor in on_device:
            shim.label_tensor(tensor, "cuda")


def _operations_of(namespace):
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith(f"{namespace}::"):
            name, _, overload = full_name.partition("::")[2].partition(".")
            yield getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def _has_kernel(operation, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key)


def _call_kernel(operation, key, args, kwargs):
    assert _has_kernel(operation, key), operation  # or torch would crash
    return operation._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)


def _register(operation, kernel):
    if not _LIBRARIES or _LIBRARIES[-1].ns != operation.namespace:
        _LIBRARIES.append(torch.library.Library(operation.namespace, "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # that the collectives have CUDA kernels already
        # A real kernel is C++, which Dynamo never steps into.
        _LIBRARIES[-1].impl(operation, torch.compiler.disable(kernel), "CUDA", allow_override=True)
