"""Run gpu_check.py on a device that is only imitated, to find device mistakes without a GPU. Arguments go to it.

The device keeps its values on the CPU, but holds to a GPU's rules: the tensors of an operation lie on one device,
NumPy cannot read them, and (as on MPS) there is no float64. It shows nothing about a real GPU's kernels, 16-bit
precision or speed. It is built on torch's private interface for back ends in Python, as of torch 2.14.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
FACTORIES = aten.empty_strided.default, aten.empty.memory_format, aten.arange.default, aten.arange.start
FACTORIES += aten.arange.start_step, aten.eye.default, aten.linspace.default
TAKE_HOST_INDICES = aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, *_: Any) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, *_: Any) -> None:
        pass


backend_registration._setup_privateuseone_for_python_backend("mock", Backend())
DEVICE = torch.device("mock", 0)


class OnDevice(Tensor):
    values_on_cpu: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values: Tensor) -> "OnDevice":
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        return compute(operation, arguments, options or {})

    def __deepcopy__(self, _: Any) -> "OnDevice":
        copy = OnDevice(self.values_on_cpu.clone()).requires_grad_(self.requires_grad)
        vars(copy).update({key: value for key, value in vars(self).items() if key in ("_is_param", "_is_buffer")})
        return copy

    def tolist(self) -> Any:
        return self.values_on_cpu.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError("NumPy cannot read a tensor on the device")
        return self.values_on_cpu.numpy(force=True)


def compute(operation: Any, arguments: Any, options: dict[str, Any]) -> Any:
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
    may_mix = operation is aten.copy_.default or (operation in TAKE_HOST_INDICES and not arguments[0].is_cpu)
    if not may_mix and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{operation} got a tensor that was left on the CPU")
    target = options.get("device")
    arguments, options = tree_map_only(OnDevice, lambda tensor: tensor.values_on_cpu, (arguments, options))
    results = operation(*arguments, **options | ({"device": torch.device("cpu")} if target else {}))
    if target and target.type == "cpu":
        return results
    changed = {id(getattr(t, "values_on_cpu", t)): t for t in tensors} if operation._schema.is_mutable else {}

    def on_device(values: Tensor) -> Tensor:
        if id(values) in changed:
            return changed[id(values)]
        if values.dtype == torch.float64:
            raise TypeError(f"{operation} made float64 on the device")
        return OnDevice(values)

    return tree_map_only(Tensor, on_device, results)


def copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    return compute(aten.copy_.default, (target, source), {})


library = torch.library.Library("aten", "IMPL")
library.impl("_copy_from", copy_from, "PrivateUse1")
for factory in FACTORIES:
    library.impl(factory, lambda *a, make=factory, **k: compute(make, a, k | {"device": DEVICE}), "PrivateUse1")
torch.autograd.set_multithreading_enabled(False)

if __name__ == "__main__":
    from cnncli.nn import device

    choose = device.choose_device  # replaced before the modules that use it are imported
    device.choose_device = lambda name="auto": DEVICE if name == str(DEVICE) else choose(name)
    import gpu_check

    sys.argv[1:1] = ["--device", str(DEVICE), "--only", *gpu_check.CHECKS]
    gpu_check.main()
