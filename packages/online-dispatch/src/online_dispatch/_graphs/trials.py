"""Running a graph, forward and backward, on copies of its inputs. The job notices nothing of it."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._ops.evidence import Uncheckable
from .._ops.random_state import RandomState
from .._ops.tensors import dense_host_copy, is_inexact, same_bytes
from .graph import copied

Results = dict[str, Tensor]
"""On the host, by name: `output[0]`, `input[3]` if that was modified, and `the gradient of input[3]`."""
GRADIENT = "the gradient of "


def copies_of(inputs: Sequence[Any]) -> list[Any]:
    """With the same strides, overlaps and part in autograd."""
    tensors = {id(item): item for item in inputs if isinstance(item, Tensor)}
    places = {key: (item.device, item.untyped_storage().data_ptr()) for key, item in tensors.items()}
    sharers, storages, copies = Counter(places.values()), {}, {}
    for key, tensor in tensors.items():
        with torch.no_grad():
            if tensor.numel() and (sharers[places[key]] > 1 or not tensor.is_contiguous()):
                if places[key] not in storages:
                    storages[places[key]] = tensor.untyped_storage().clone()
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                copy = tensor.new_empty(0).set_(storages[places[key]], *layout)
            else:
                copy = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
                )
                copy.copy_(tensor)
        if isinstance(tensor, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, tensor.requires_grad)
        elif tensor.requires_grad and tensor.is_leaf:
            copy.requires_grad_()
        elif tensor.requires_grad:
            with torch.enable_grad():
                copy = _Computed.apply(copy.requires_grad_())
        copies[key] = copy
    return [copies.get(id(item), item) for item in inputs]


class _Computed(torch.autograd.Function):
    """The same memory, as the result of an op: unlike a leaf, that may be modified in place."""

    @staticmethod
    def forward(context: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        return grad


def compiled_with(backend: Any, module: fx.GraphModule) -> Callable[..., Any]:
    """Through Dynamo again, so that the backend gets the graph as it gets any other."""
    was_asked = False

    def compile_graph(graph: fx.GraphModule, example_inputs: list[Any]) -> Any:
        nonlocal was_asked
        was_asked = True
        return backend(graph, example_inputs)

    compiled = torch.compile(
        copied(module).forward, backend=compile_graph, dynamic=getattr(backend, "dynamic", None)
    )

    def run(*inputs: Any) -> Any:
        results = compiled(*inputs)
        if not was_asked:
            raise Uncheckable("could not be compiled again for checking")
        return results

    return run


def cotangent(position: int, output: Tensor) -> Tensor:
    """The gradient that an output is given in a trial. The job's own is not known until later."""
    if output.numel() == 1:
        return torch.ones_like(output)
    values = torch.randn(output.shape, generator=torch.Generator().manual_seed(position), device="cpu")
    return values.div(math.sqrt(output.numel() or 1)).to(output.device, output.dtype)


class Conditions:
    """Those of one call of the job's: its inputs, random state and grad mode, as they were before it."""

    def __init__(self, inputs: Sequence[Any], module: fx.GraphModule) -> None:
        self.inputs = copies_of(inputs)
        devices = {item.device for item in inputs if isinstance(item, Tensor)}
        named = (node.kwargs.get("device") for node in module.graph.nodes)
        devices |= {torch.device(item) for item in named if isinstance(item, str | torch.device)}
        self.random_state = RandomState(devices)
        self.is_grad_enabled = torch.is_grad_enabled()

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(RandomState(self.random_state.devices).restore)
            self.random_state.restore()
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            # Autocast would keep a cast of each copied weight, and a checkpoint would count what is saved.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            if torch._C._autograd._top_saved_tensors_default_hooks(False):
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
            yield

    def run(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        mode: contextlib.AbstractContextManager[Any] | None = None,
    ) -> Results:
        copies = copies_of(inputs)
        # Taken now, since an op in place gives an input another place in autograd's graph.
        edges = {
            f"{GRADIENT}input[{position}]": (torch.autograd.graph.get_gradient_edge(item), item)
            for position, item in enumerate(copies)
            if isinstance(item, Tensor) and item.requires_grad and not torch.is_inference_mode_enabled()
        }
        with self.again():
            with mode or contextlib.nullcontext():
                outputs = function(*copies)
            results = forward_results(outputs, copies, inputs)
            roots = {i: item for i, item in enumerate(outputs) if getattr(item, "requires_grad", False)}
            if not (roots and edges):
                return results
            grads = [cotangent(position, item) for position, item in roots.items()]
            with mode or contextlib.nullcontext(), torch._C._DisableAutocast():
                wanted = [edge for edge, _ in edges.values()]
                found = torch.autograd.grad(list(roots.values()), wanted, grads, allow_unused=True)
        for (name, (_, item)), grad in zip(edges.items(), found, strict=True):
            results[name] = _on_host(torch.zeros_like(item) if grad is None else grad)
        return results


def _on_host(tensor: Tensor) -> Tensor:
    return dense_host_copy(tensor.detach().to_dense())


def forward_results(outputs: Sequence[Any], after: Sequence[Any], before: Sequence[Any]) -> Results:
    results = {
        f"output[{position}]": _on_host(item)
        if isinstance(item, Tensor)
        else torch.tensor(item, device="cpu")
        for position, item in enumerate(outputs)
        if isinstance(item, Tensor | int | float)
    }
    for position, (new, old) in enumerate(zip(after, before, strict=True)):
        # Not by its version, which batch norm and fused optimizers leave as it is.
        if isinstance(new, Tensor) and not torch.equal(new, old):
            new, old = _on_host(new), _on_host(old)
            if new.shape != old.shape or not (is_inexact(new.dtype) and same_bytes(new, old)):
                results[f"input[{position}]"] = new
    return results
