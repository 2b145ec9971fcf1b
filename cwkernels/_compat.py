"""The only user of torch's private names. Each is a shortcut: without it, a slower public path runs."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def find_private(path: str, default: Any = None) -> Any:
    """Returns the attribute of torch at the dotted `path`, or `default` if this torch has none."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return default


def _encode_key_sets(keys: list[str], autograd_keys: list[str]) -> set[int]:
    """Returns the bits of a dispatch key set inside inference mode, and with `autograd_keys` outside it."""
    key_set, encodings = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined), set()
    for names in keys, autograd_keys:
        for name in names:
            key_set = key_set.add(getattr(torch._C.DispatchKey, name))
        encodings.add(key_set.raw_repr())
    return encodings


try:
    _get_tensor_keys, _get_thread_keys = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set
    _DEFAULT_THREAD_KEYS = _encode_key_sets(["BackendSelect"], ["ADInplaceOrView"])
    _DEFAULT_TENSOR_KEYS = {
        keys
        for device in ("CPU", "CUDA")
        for keys in _encode_key_sets([device, f"Autocast{device}"], ["ADInplaceOrView", f"Autograd{device}"])
    }
except AttributeError:
    _DEFAULT_TENSOR_KEYS = set()

_below_autograd = find_private("_C._AutoDispatchBelowAutograd")
_will_execute_node = find_private("_C._will_engine_execute_node", lambda node: True)
is_transform_active: Callable[[], bool] = find_private("_C._are_functorch_transforms_active", lambda: True)
get_cuda_device: Callable[[], int] = find_private("_C._cuda_getDevice", torch.cuda.current_device)
get_cuda_stream: Callable[[int], int] = find_private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

# For the trainer, which uses torch's own optimizer step and layers where one is None.
fused_adamw = find_private("_fused_adamw_")
onednn_linear = find_private("ops.mkldnn._linear_pointwise.default")
relu_backward = find_private("ops.aten.threshold_backward.default")


def is_forward_mode_active() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_autograd_enabled() -> bool:
    """Returns whether what is computed now may be differentiated later, in either mode."""
    return torch.is_grad_enabled() or is_forward_mode_active()


def can_bypass_dispatcher(x: Tensor) -> bool:
    """Returns whether the dispatcher would pass `x` straight to a kernel: no tracer, transform or lazy view.

    It lists the harmless dispatch keys, so any key that a later torch adds takes the dispatcher path.
    """
    return (
        bool(_DEFAULT_TENSOR_KEYS)
        and _get_tensor_keys(x).raw_repr() in _DEFAULT_TENSOR_KEYS
        and _get_thread_keys().raw_repr() in _DEFAULT_THREAD_KEYS
        and not is_forward_mode_active()
    )


def can_read_without_sync(x: Tensor) -> bool:
    """Returns whether reading the values of `x` neither waits for a device nor breaks a trace."""
    return not torch.compiler.is_compiling() and x.is_cpu and can_bypass_dispatcher(x)


def is_first_grad_used(ctx: Any) -> bool:
    """Returns whether the running backward pass uses the gradient of a Function's first input.

    `needs_input_grad` is True also for an input that `torch.autograd.grad` was not asked about.
    """
    try:
        return ctx.needs_input_grad[0] and _will_execute_node(ctx.next_functions[0][0])
    except RuntimeError:  # the input is a leaf whose gradient torch.autograd.grad returns
        return True


def call_below_autograd(operator: Callable[..., Any], *arguments: Any) -> Any:
    """Calls an operator without its autograd kernel."""
    if _below_autograd:
        with _below_autograd():
            return operator(*arguments)
    with torch.inference_mode():
        outputs = operator(*arguments)
    return outputs.clone() if isinstance(outputs, Tensor) else tuple(output.clone() for output in outputs)


def register_transform_kernel(library: torch.library.Library, name: str, kernel: Callable[..., Any]) -> None:
    """Makes torch.func call `kernel` in place of the operator, before any transform handles it."""
    with contextlib.suppress(RuntimeError):  # this torch has no such dispatch key
        library.impl(name, kernel, "FuncTorchDynamicLayerFrontMode")


_peek_transform = find_private("_C._functorch.peek_interpreter_stack")
_GRAD_TRANSFORM = find_private("_C._functorch.TransformType.Grad")
_GradInterpreter = find_private("_functorch.pyfunctorch.GradInterpreter")
_SingleLevelFunction = find_private("autograd.function._SingleLevelFunction")
_allow_single_level = find_private("_functorch.utils.enable_single_level_autograd_function")
_wrap_for_grad = find_private("_C._functorch._wrap_for_grad")
_unwrap_for_grad = find_private("_C._functorch._unwrap_for_grad")
_get_level = find_private("_C._functorch.maybe_get_level")
_CAN_APPLY_AT_ONE_LEVEL = None not in (
    _peek_transform,
    _GRAD_TRANSFORM,
    _GradInterpreter,
    _SingleLevelFunction,
    _allow_single_level,
    _wrap_for_grad,
    _unwrap_for_grad,
    _get_level,
)


@functools.cache
def _make_single_level(function: Any) -> Any:
    """Returns `function` for the innermost level of torch.func.grad. torch builds this at each call."""

    def forward(*inputs: Any) -> Any:
        interpreter = _GradInterpreter(_peek_transform())
        level = interpreter.level()
        inputs = tuple(_unwrap_for_grad(x, level) if isinstance(x, Tensor) else x for x in inputs)
        with torch.enable_grad(), interpreter.lower():
            is_differentiable = is_transform_active() or any(
                isinstance(x, Tensor) and x.requires_grad for x in inputs
            )
            outputs = apply_function(function, *inputs) if is_differentiable else function.forward(*inputs)
        if isinstance(outputs, Tensor):
            return _wrap_for_grad(outputs, level)
        return tuple(_wrap_for_grad(output, level) for output in outputs)

    methods = {"forward": forward, "setup_context": function.setup_context, "backward": function.backward}
    return type(
        function.__name__, (_SingleLevelFunction,), {name: staticmethod(m) for name, m in methods.items()}
    )


def apply_function(function: Any, *inputs: Any) -> Any:
    """Returns `function.apply(*inputs)`, several times faster under torch.func.grad."""
    if not torch.is_grad_enabled() and is_transform_active():
        # torch.func enables grad mode for the outer transforms, which would then differentiate through
        # no_grad. A copy is a constant for all of them, and keeps its forward-mode tangents.
        inputs = tuple(x.clone() if isinstance(x, Tensor) else x for x in inputs)
    if _CAN_APPLY_AT_ONE_LEVEL and not is_forward_mode_active() and not torch.compiler.is_compiling():
        transform = _peek_transform()
        if transform is not None and transform.key() == _GRAD_TRANSFORM:
            level = transform.level()
            levels = [_get_level(x) if isinstance(x, Tensor) else level for x in inputs]
            if min(levels) >= -1:  # no tensor has outlived its transform
                inputs = tuple(
                    x if x_level == level else _wrap_for_grad(x, level)
                    for x, x_level in zip(inputs, levels, strict=True)
                )
                with _allow_single_level():
                    return _make_single_level(function).apply(*inputs)
    return function.apply(*inputs)
