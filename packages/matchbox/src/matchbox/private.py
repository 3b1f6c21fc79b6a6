"""Every use of PyTorch's private names, so that a new release has one file to break."""

import functools
import gc
import inspect
import operator
import os
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils._device
import torch.utils._python_dispatch
import torch.utils.checkpoint
from torch import Tensor

from matchbox.errors import PACKAGE, is_library, refusal

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# Inside this context neither the mode nor a subclass sees an op.
unobserved: Any = torch._C.DisableTorchFunction
observed: Any = torch._C._EnableTorchFunction
without_autocast: Any = torch._C._DisableAutocast
mode_count = torch._C._len_torch_function_stack
modes_are_on = torch._C._is_torch_function_mode_enabled
_CPU, _STRIDED = torch.device("cpu"), torch.strided
make_wrapper: Any = Tensor._make_wrapper_subclass
# Custom functions of PyTorch's own that must see all examples at once.
MODULE_HOOK_POINT: Any = torch.nn.modules._functions.BackwardHookFunction
CHECKPOINT: Any = torch.utils.checkpoint.CheckpointFunction
SYNC_BATCH_NORM: Any = torch.nn.modules._functions.SyncBatchNorm
DDP_SINK: Any = torch.nn.parallel.distributed._DDPSink
SAVE_INPUTS: Any = getattr(torch.utils.checkpoint, "_NoopSaveInputs", None)  # Before torch 2.13.
# The ops that `torch.set_default_device` and `with torch.device(...)` apply to.
CONSTRUCTORS: set[Any] = torch.utils._device._device_constructors()
IS_LEFT_ALIGNED: Any = torch._nested_tensor_from_mask_left_aligned
GROUPED_MM: Any = torch._grouped_mm  # What `F.grouped_mm` calls.
# What `torch.distributions` checks its arguments with, and the reduction that each stands for.
CHECKS = {
    getattr(space, f"_is_{name}_true"): getattr(torch, name)
    for name in ("all", "any")
    for space in (torch, Tensor)
}
# False inside the `forward` of an `autograd.Function`, and in inference mode.
tracks_tangents = torch._C._is_fwd_grad_enabled
is_transforming = torch._C._are_functorch_transforms_active  # Under `torch.func`.
DispatchMode: Any = torch.utils._python_dispatch.TorchDispatchMode
running_node: Any = torch._C._current_autograd_node
running_pass = torch._C._current_graph_task_id
will_run = torch._C._will_engine_execute_node  # Whether the running pass needs a node.
after_pass: Any = torch.autograd.Variable._execution_engine.queue_callback
age: Any = operator.methodcaller("_sequence_nr")  # Of an autograd node. A later one's is greater.
next_age: Callable[[], int] = torch._C._autograd._get_sequence_nr
MODULE_CALL = "_call_impl"  # The method under `__call__`, with or without `compile()`.
INITIALISE_LAZY: Any = torch.nn.modules.lazy.LazyModuleMixin._infer_parameters
FLASH_ATTENTION: Any = torch.ops.aten._flash_attention_forward.default
NO_CHANGE = nullcontext()
STOP_RECOMPUTING: Any = torch.utils.checkpoint._StopRecomputationError
DYNAMO = "torch._dynamo"
_COMPILE_THEMSELVES = ("torch._higher_order_ops", "torch.nn.attention")
_PUT_OFF = ("force_eager", "eager_then", "aot_eager_then")
_SWITCHED_OFF = (
    ("torch._functorch.config", "donated_buffer"),  # A backward pass in a branch keeps the graph.
    (f"{DYNAMO}.config", "optimize_ddp"),  # It would hand the backend pieces of a graph.
    (f"{DYNAMO}.config", "skip_nnmodule_hook_guards"),  # A new hook would not run.
    ("torch.backends.mha", "_is_fastpath_enabled"),  # It would hide a whole layer in one op.
)
_DYNAMOS_WRAPPER = os.path.join("_dynamo", "external_utils.py")
SET_GRAD, LOG_USAGE = torch._C._set_grad_enabled, torch._C._log_api_usage_once
ENTER_AUTOCAST: Any = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST: Any = torch.amp.autocast_mode._exit_autocast
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
contiguous_strides: Any = torch._prims_common.make_contiguous_strides_for
_RELAYS = (PACKAGE, torch.overrides.__file__, torch.utils._device.__file__)  # They pass an op on.
_MODULES = torch.nn.modules.module
_VMAP_LOCK = threading.RLock()
_INTERCEPTED = ContextVar("matchbox.intercepted", default=False)


def placeholder(cls: type[T], dtype: torch.dtype) -> T:
    """A 0-d instance of a Tensor subclass with no storage, so there is no value to misread."""
    # Keywords would make this call a third slower.
    return make_wrapper(cls, (), None, None, None, dtype, _STRIDED, _CPU)  # type: ignore[no-any-return]


def version(tensor: Tensor) -> int:
    """A count of the writes to a tensor, where PyTorch keeps one."""
    return 0 if tensor.is_inference() else tensor._version


def is_hooked(tensor: Tensor) -> bool:
    """Whether the user has asked to see a tensor's gradient."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


def has_tangents() -> bool:
    """Whether forward mode or `torch.func` is in use. Our own autograd functions serve neither."""
    return torch.autograd.forward_ad._current_level >= 0 or is_transforming()


def unwrapped(tensor: Tensor) -> Tensor:
    """What lies under the wrappers of `torch.func`, with a dimension more for each `vmap`."""
    functorch: Any = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor


def to_numpy(tensor: Tensor) -> Any:
    """The values on the host, even under `torch.func.grad`."""
    if not is_transforming():
        return tensor.cpu().numpy()
    values = unwrapped(tensor)
    if values.dim() != tensor.dim():
        raise refusal("Under vmap, a condition cannot depend on what is mapped. Use torch.where.")
    with torch._C._DisableFuncTorch():
        return values.cpu().numpy()


def storage_id(tensor: Tensor) -> int:
    """A number that tensors have in common exactly when they share memory."""
    if tensor.layout is not torch.strided:
        return id(tensor)
    try:
        return int(tensor.untyped_storage()._cdata)
    except NotImplementedError:
        return int(unwrapped(tensor).untyped_storage()._cdata)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def base(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def packs_saved_tensors() -> bool:
    """Whether hooks see what autograd saves, as in a checkpoint."""
    functions: Any = torch._C._autograd
    return functions._top_saved_tensors_default_hooks(True) is not None


def base_of(tensor: Tensor) -> Tensor:
    base = tensor._base
    return tensor if base is None else base


def is_view_of(view: Tensor, tensor: Tensor) -> bool:
    """Whether two tensors share memory and, if they have a gradient, the base that it goes to."""
    if not view.requires_grad:
        return storage_id(view) == storage_id(tensor)
    return view._base is (tensor if tensor._base is None else tensor._base)


def are_sole_owners(family: list[Any]) -> bool:
    """Whether no other view and no autograd graph refers to a tensor, its views or their memory."""
    views = sum(view._base is family[0] for view in family[1:])
    held = sum(member._use_count() - 1 for member in family)
    return bool(held == views and are_all_views(family))


def are_all_views(family: list[Any]) -> bool:
    """Whether no other tensor shares the memory of these."""
    storage = family[0].untyped_storage()  # This object is one more user of the memory.
    return bool(torch._C._storage_Use_Count(storage._cdata) <= len(family) + 1)


def saved(kind: type) -> set[str]:
    """The names of the tensors that a kind of autograd node keeps."""
    return {
        name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_")
    }


def saved_value(node: Any, name: str) -> Any:
    """What an autograd node has kept of its op's argument of this name."""
    value = getattr(node, f"_saved_{name}")
    return value - 2**64 if type(value) is int and value >= 2**63 else value  # It comes unsigned.


def output_of(node: Any, output: int) -> Any:
    """The `shape` and `dtype` of one result of the op that made a node."""
    return node._input_metadata[output]


def output_count(node: Any) -> int:
    return len(node._input_metadata)


def can_run_node(node: Any) -> bool:
    """Whether `run_node` gives all that a backward pass would."""
    function = function_of(node)
    is_usual = function not in (CHECKPOINT, MODULE_HOOK_POINT) and output_count(node) == 1
    return function is None or is_usual


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether ATen has an elementwise op of this name, and no reduction."""
    packet: Any = getattr(torch.ops.aten, name, None)
    own = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in x.tags for x in own) and name not in ("max", "min")


def run_node(node: Any, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """What an autograd node gives for each input, before a broadcast one is summed."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        if isinstance(node, CHECKPOINT._backward_cls) or any(x is None for x in gradients):
            return [None] * len(node.next_functions)  # The first has run a pass of its own.
        found = node.apply(*gradients)  # type: ignore[no-untyped-call]
        found = found if isinstance(found, tuple) else (found,)
        # It has a result for every argument, but an edge for the tensors alone.
        needed = iter([x for x, needs in zip(found, node.needs_input_grad, strict=False) if needs])
        return [None if child is None else next(needed) for child, _ in node.next_functions]
    found = node(*gradients)
    return found if isinstance(found, tuple) else (found,)


@contextmanager
def unpacking_again() -> Iterator[None]:
    """A checkpoint hands out each saved tensor once, and recomputes for a new group."""
    functions: Any = torch._C
    group = functions._get_graph_exec_group()
    functions._set_graph_exec_group(torch.utils.checkpoint.GraphExecGroup())
    try:
        yield
    finally:
        functions._set_graph_exec_group(group)


def hooks_of(tensor: Tensor) -> list[Any]:
    with unobserved():
        return list((tensor._backward_hooks or {}).values())


def hook_tables(leaf: Tensor) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """A leaf's hooks that run before its gradient is added to `grad`, and those that run after."""
    return leaf._backward_hooks or {}, leaf._post_accumulate_grad_hooks or {}


def function_of(node: Any) -> Any:
    """The custom function that made an autograd node, if one did."""
    return getattr(node, "_forward_cls", None)


def around_backward(node: Any, run: Callable[..., Any]) -> None:
    """Have the node of a custom function call `run(backward, *gradients)`."""
    ref, apply = weakref.ref(node), type(node).apply
    node.apply = lambda *gradients: run(functools.partial(apply, ref()), *gradients)


def moves_without_gradient(frame: types.FrameType) -> bool:
    """Whether an optimiser is collecting gradients, and a zero would not leave all as it is."""
    group = frame.f_locals.get("group", {}) if frame.f_code.co_name == "_init_group" else None
    if group is None or "nesterov" not in group:  # Only SGD can do without a state.
        return group is not None
    return bool(group["momentum"] or group["weight_decay"])


@contextmanager
def timing_kernels(wanted: bool) -> Iterator[list[float]]:
    """After the block, the list has the seconds of each outermost op."""
    seconds: list[float] = []
    autograd: Any = torch.autograd
    if not wanted or autograd._profiler_enabled():
        yield seconds
        return
    # The newer profiler takes a tenth of a second to start, and logs to the terminal.
    profiler: Any = torch._C._profiler
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU, *[False] * 5, profiler._ExperimentalConfig()
    )
    autograd._enable_profiler_legacy(config)
    try:
        yield seconds
    finally:
        threads = autograd._disable_profiler_legacy()
    for events in threads:
        running = []
        for event in events:
            if event.kind() == "push" and event.name().startswith("aten::"):
                running.append(event)
            elif event.kind() == "pop" and running and event.handle() == running[-1].handle():
                start = running.pop()
                seconds += [] if running else [start.cpu_elapsed_us(event) / 1e6]


def is_in_place(op: Any) -> bool:
    return bool(op._schema.is_mutable)


@functools.cache
def is_functional(name: str) -> bool:
    """Whether ATen has an op of this name, which only computes new tensors of known shapes."""
    packet: Any = getattr(torch.ops.aten, name, None)
    tags = torch.Tag
    unfit = {tags.nondeterministic_seeded, tags.dynamic_output_shape, tags.data_dependent_output}
    for overload in [getattr(packet, each) for each in packet.overloads()] if packet else ():
        arguments = overload._schema.arguments
        if unfit & {*overload.tags} or any(x.alias_info and not x.is_out for x in arguments):
            return False
    return packet is not None


def vmap(function: Callable[[list[Tensor]], list[Tensor]], stacks: list[Tensor]) -> list[Tensor]:
    """`torch.vmap`, which raises where that would loop, and compiles nothing on first use."""
    functorch: Any = torch._C._functorch
    count = stacks[0].size(0)
    with _VMAP_LOCK:  # The switch is the process's.
        may_loop = functorch._is_vmap_fallback_enabled()
        level = functorch._vmap_increment_nesting(count, "error")
        try:
            functorch._set_vmap_fallback_enabled(False)
            results = function([functorch._add_batch_dim(x, 0, level) for x in stacks])
            return [functorch._remove_batch_dim(x, level, count, 0) for x in results]
        finally:
            functorch._set_vmap_fallback_enabled(may_loop)
            functorch._vmap_decrement_nesting()


def registered_op(op: Any) -> Any:
    """The entry of `torch.ops` for what `torch.library.custom_op` returns, or else `op`."""
    return op._opoverload.overloadpacket if hasattr(op, "_opoverload") else op


def mode_is_on(kind: type) -> bool:
    for index in range(mode_count()):
        if isinstance(torch._C._get_function_stack_at(index), kind):
            return True
    return False


@contextmanager
def without_mode(kind: type) -> Iterator[None]:
    """Run a block with the modes of one kind off, and all others as they are."""
    stack = [torch._C._pop_torch_function_stack() for _ in range(mode_count())][::-1]
    try:
        for mode in stack:
            if not isinstance(mode, kind):
                torch._C._push_on_torch_function_stack(mode)
        yield
    finally:
        for _ in range(mode_count()):
            torch._C._pop_torch_function_stack()
        for mode in stack:
            torch._C._push_on_torch_function_stack(mode)


def own_function(name: str) -> Any:
    """`torch.<name>` as PyTorch made it, if there is one. torch_geometric replaces some."""
    found = getattr(torch, name, None)
    if type(found) is types.FunctionType:
        home = str(found.__globals__.get("__name__"))
        if home.partition(".")[0] != "torch":
            return getattr(torch._C._VariableFunctions, name, found)
    return found


SELECT = own_function("select")


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    most_queries: int,
    most_keys: int,
    dropout: float,
    scale: float | None,
    window: Any,
) -> Tensor:
    """The op under `varlen_attn`, which itself has no dropout, nor grouped queries in torch 2.11.

    A query sees `window[0]` keys before its own and `window[1]` after it. None is no limit.
    """
    causal = window == (None, 0)
    left, right = (None, None) if causal else window
    operands = q, k, v, query_offsets, key_offsets, most_queries, most_keys
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    return FLASH_ATTENTION(*operands, dropout, causal, False, **options)[0]  # type: ignore[no-any-return]


def is_readable(tensor: Tensor) -> bool:
    """Whether NumPy can see a tensor's values, as it cannot under `vmap` or a dispatch mode."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and torch._C._has_storage(tensor)
    return is_plain and not torch._C._len_torch_dispatch_stack() and not tensor.requires_grad


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether a tensor is neither a view of another nor a leaf that is being trained."""
    with unobserved():
        return tensor._base is None and not (tensor.is_leaf and tensor.requires_grad)


def variables_of(function: Any) -> Mapping[str, Any]:
    """The local variables of a function of PyTorch's, if it has called the running op itself."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_RELAYS):
        frame = frame.f_back
    return frame.f_locals if frame.f_code is inspect.unwrap(function).__code__ else {}


def is_detecting_causality() -> bool:
    """Whether a transformer is comparing its mask with a causal one, to get a hint."""
    return bool(variables_of(torch.nn.modules.transformer._detect_is_causal_mask))


def is_counting_batches(tensor: Tensor) -> bool:
    """Whether a BatchNorm is running, and this is its counter."""
    kinds = torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm  # The other ranks share the first's code.
    running = (variables_of(kind.forward).get("self") for kind in kinds)
    return any(norm is not None and norm.num_batches_tracked is tensor for norm in running)


def _frame_of(function: Any, until: str | None = None) -> types.FrameType | None:
    """The innermost running call of a function, unless one that is named `until` lies between."""
    frame, code = inspect.currentframe(), inspect.unwrap(function).__code__
    while frame is not None and frame.f_code is not code:
        frame = None if frame.f_code.co_name == until else frame.f_back
    return frame


def missed_encoder_shortcut() -> tuple[Tensor, bool] | None:
    """If a `TransformerEncoder` is running that would use nested tensors were it not for batches:
    its padding mask, and whether it would first check that padding comes last.

    It decides in plain Python, so only its variables tell. It has `tensor_args` once all else
    allows the shortcut.
    """
    frame = _frame_of(torch.nn.TransformerEncoder.forward)
    own = frame.f_locals if frame else {}
    tensors = own.get("tensor_args")
    if tensors is None or own["convert_to_nested"]:
        return None
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return None
    return own["src_key_padding_mask"], getattr(own["self"], "mask_check", True)


def is_in_checkpoint() -> bool:
    return _frame_of(torch.utils.checkpoint.checkpoint) is not None


def is_checkpointing() -> bool:
    """Whether a checkpoint has called the running code, with no call of a module in between."""
    return _frame_of(torch.utils.checkpoint.checkpoint, until=MODULE_CALL) is not None


def is_saved(module: torch.nn.Module, name: Any) -> bool:
    """Whether an attribute is a parameter or a persistent buffer."""
    own = vars(module)
    buffer = name in own.get("_buffers", ()) and name not in own["_non_persistent_buffers_set"]
    return buffer or name in own.get("_parameters", ())


def own_parameters(module: torch.nn.Module, names: Sequence[str]) -> list[Any] | None:
    """The parameters with these names, unless one is computed, as by a parametrization."""
    own = module._parameters
    return [own[name] for name in names] if all(map(own.__contains__, names)) else None


def member(module: torch.nn.Module, name: str) -> Any:
    """`getattr` for what is usually a parameter. Python would first raise an error and catch it."""
    own = module.__dict__
    usual = type(module).__module__.startswith("torch.nn.modules.") and name not in own
    return (
        own["_parameters"][name] if usual and name in own["_parameters"] else getattr(module, name)
    )


def is_table_holder(module: torch.nn.Module) -> bool:
    """Whether a module has buffers, but neither parameters nor modules."""
    return bool(module._buffers) and not module._parameters and not module._modules


def is_lazy(module: torch.nn.Module) -> bool:
    """Whether a lazy module has yet to see an input."""
    return "_initialize_hook" in vars(module)


def is_parametrized(module: torch.nn.Module) -> bool:
    return "parametrizations" in module._modules


def is_registry(module: torch.nn.Module, items: Any) -> bool:
    return items is module._buffers or items is module._parameters


def extra_state(module: torch.nn.Module) -> Any:
    """What a module adds to its `state_dict` by itself."""
    own = type(module).get_extra_state is not torch.nn.Module.get_extra_state
    return module.get_extra_state() if own else None


def swap(a: Any, b: Any) -> None:
    """`torch.utils.swap_tensors`, for tensors that may have weak references."""
    a.__class__, b.__class__ = type(b), type(a)
    a.__dict__, b.__dict__ = vars(b), vars(a)
    torch._C._swap_tensor_impl(a, b)


def only_runs_forward(module: torch.nn.Module) -> bool:
    """A quick test that a module has no hooks, table or graph, and one mode for all examples."""
    own, shared = module.__dict__, _MODULES
    return type(own.get("training")) is bool and not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or (own["_buffers"] and is_table_holder(module))
        or "_compiled_call_impl" in own
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling a module does more than call its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_global_hooks()
    )


def _has_global_hooks() -> bool:
    shared = _MODULES
    return bool(
        shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def shared_hooks() -> list[Any] | None:
    """The forward hooks of all modules, or None if `call_with_hooks` can replace `forward`."""
    shared = torch.nn.modules.module
    hooks = [*shared._global_forward_hooks.values(), *shared._global_forward_pre_hooks.values()]
    return hooks if _has_global_hooks() else None


def call_with_hooks(module: Any, forward: Any, run: Any, args: Any, kwargs: Any) -> Any:
    """Call a module by PyTorch's own protocol, with another `forward` and `run` to call hooks."""
    protocol: Any = torch.nn.Module
    if _has_global_hooks():
        return protocol.__call__(module, *args, **kwargs)

    full, deprecated = module._get_backward_hooks()
    if deprecated:
        raise refusal(
            "register_backward_hook would see packed rows. Use register_full_backward_hook."
        )

    def bound(hook: Any) -> Any:
        return lambda _, *rest: hook(module, *rest)

    stand_in = types.SimpleNamespace(**{**vars(module), "forward": forward})
    stand_in._get_backward_hooks = lambda: (list(map(bound, full)), [])
    stand_in._get_backward_pre_hooks = lambda: list(map(bound, module._get_backward_pre_hooks()))
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        own = vars(module)[name].items()
        setattr(stand_in, name, {key: bound(functools.partial(run, hook)) for key, hook in own})
    return protocol._call_impl(stand_in, *args, **kwargs)


def intercept_custom_functions(handler: Callable[..., Any]) -> None:
    """Send `autograd.Function.apply` through `handler(apply, args, kwargs)`.

    It bypasses `__torch_function__`, and would lose the gradient of a batch's rows.
    """
    owner: Any = torch.autograd.Function
    if isinstance(vars(owner)["apply"], classmethod):
        # Before torch 2.14 it calls its base class's, and so does a name bound to it earlier.
        owner = torch.autograd.function._SingleLevelFunction
    original = inspect.getattr_static(owner, "apply")

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        token = _INTERCEPTED.set(True)
        try:
            return handler(original.__get__(None, cls), args, kwargs)
        finally:
            _INTERCEPTED.reset(token)

    owner.apply = classmethod(apply)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without the layers of Python around it, for plain tensors only."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)  # type: ignore[no-any-return]


def missed_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running that was not intercepted."""
    return not (tracks_tangents() or torch.is_inference_mode_enabled() or _INTERCEPTED.get())


def is_fsdp_hook_point(function: type) -> bool:
    """Whether this is FSDP2's `autograd.Function`. Importing FSDP would take a second."""
    is_fsdp = function.__module__.startswith("torch.distributed.fsdp")
    return is_fsdp and function.__name__ == "RegisterPostBackwardFunction"


def intercept_ddp_outputs(reveal: Callable[[Any], Any]) -> None:
    """Have `DistributedDataParallel` look for its outputs' graphs in `reveal(output)`.

    It reads them in C++, where a batch has none, and would take every parameter for unused.
    """
    owner: Any = torch.nn.parallel.distributed
    search = owner._find_tensors
    owner._find_tensors = lambda output: search(reveal(output))


def script_attributes(script: Any) -> list[tuple[str, Any]]:
    """Those of the module that has this method, and of the modules in it."""
    if not isinstance(script, torch._C.ScriptMethod):
        return []
    functions: Any = torch._C
    return list(functions._jit_debug_module_iterators(script.owner)["named_attributes_r"])


def intercept_scripts(handler: Callable[..., Any], check: Callable[..., None]) -> None:
    """Send each call of TorchScript through `handler(script, run, args, kwargs)`.

    `check(module, name, value)` comes before an assignment to a scripted module.
    """
    owner: Any = torch.jit._script.RecursiveScriptModule
    store = owner.__setattr__

    def assign(module: Any, name: str, value: Any) -> None:
        if not module._initializing:
            check(module, name, value)
        store(module, name, value)

    owner.__setattr__ = assign

    def intercept(kind: Any) -> None:
        run = kind.__call__
        kind.__call__ = lambda self, /, *args, **kwargs: handler(self, run, args, kwargs)

    intercept(torch._C.ScriptFunction)
    intercept(torch._C.ScriptMethod)


def intercept_compiled_calls(take_over: Callable[..., Callable[[], None] | None]) -> None:
    """Before a function from `torch.compile` runs, call `take_over(backend, target, args, kwargs)`.

    If that returns a function, the target runs as written, and the function is called after it.
    Compiled functions may exist already, so this replaces a name that they look up at each call.
    """
    owner: Any = sys.modules[DYNAMO].eval_frame
    choose = owner._callback_from_stance

    def callback_for(callback: Any) -> Any:
        own = sys._getframe(1).f_locals if callback else {}
        # `torch.cond` and its like compile to find the closures that need a gradient.
        home = getattr(own.get("fn"), "__module__", None) or ""
        if "args" not in own or home.startswith(_COMPILE_THEMSELVES):
            return choose(callback)
        end = take_over(_backend(callback), compiled_target(own["fn"]), own["args"], own["kwargs"])
        if end is None:
            return choose(callback)
        own["cleanups"].append(end)
        if own.get("fullgraph_count_enabled"):  # It would complain that nothing was compiled.
            owner.set_fullgraph_compiled_frame_count(-1)
            owner.set_fullgraph_compiled_frame_count(1)
        return None

    owner._callback_from_stance = callback_for


def _backend(callback: Any) -> Any:
    """The caller's backend with its mode and options, unless a stance has compiling put off."""
    stance = sys.modules[DYNAMO].eval_frame._stance
    if not callback or stance.backend is not None or stance.stance.startswith(_PUT_OFF):
        return None
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def compiled_with(function: Any) -> Any:
    """The backend, if this is a function from `torch.compile`."""
    code = function.__code__ if type(function) is types.FunctionType else None
    if code is None or code.co_name != "compile_wrapper" or "callback" not in code.co_freevars:
        return None
    return _backend(function.__closure__[code.co_freevars.index("callback")].cell_contents)


def compiled_target(function: Any) -> Any:
    """What the user gave to `torch.compile`, from what Dynamo has made of it."""
    while type(function) is types.FunctionType and hasattr(function, "__wrapped__"):
        if not function.__code__.co_filename.endswith(_DYNAMOS_WRAPPER):
            break
        function = function.__wrapped__
    owner = getattr(function, "__self__", None)
    is_call = getattr(function, "__name__", "") in ("_wrapped_call_impl", MODULE_CALL)
    return owner if is_call and isinstance(owner, torch.nn.Module) else function


def rebind_compiled_calls() -> None:
    """`module.compile()` keeps the method as it was before our wrapper. Give it the new one."""
    for module in gc.get_objects() if DYNAMO in sys.modules else ():
        is_module = issubclass(type(module), torch.nn.Module)
        compiled = vars(module).get("_compiled_call_impl") if is_module else None
        for cell in getattr(compiled, "__closure__", None) or ():
            if cell.cell_contents is getattr(compiled, "__wrapped__", ...):
                cell.cell_contents = compiled.__wrapped__ = module._call_impl  # type: ignore[union-attr]


def compiled_call_of(module: torch.nn.Module) -> Any:
    """What `module.compile()` has made, if it was called."""
    return module._compiled_call_impl


def hide_from_dynamo(classes: set[type], modules: list[str]) -> None:
    """Have Dynamo end its graph where it meets these Tensor subclasses or this code."""
    dynamo: Any = sys.modules[DYNAMO]
    dynamo.config.nontraceable_tensor_subclasses.update(classes)
    for name in modules:
        dynamo.trace_rules.add(name)


def not_compiled(wrapper: F) -> F:
    """Take off the marks that a wrapper has copied from a compiled function."""
    for name in list(vars(wrapper)):
        if name.startswith("_torchdynamo_") or name == "get_compiler_config":
            del vars(wrapper)[name]
    return wrapper


def never_compiled(function: F, callees: bool = True) -> F:
    """Dynamo will not start at this function's frame nor, with `callees`, at any below it."""
    frames: Any = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    if callees:
        function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(mode_count()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_ordinary_autograd() -> bool:
    """Whether no checkpoint, custom function, transform or dispatch mode is around the caller."""
    functions: Any = torch._C
    if packs_saved_tensors() or has_tangents():
        return False
    is_watched = functions._len_torch_dispatch_stack()
    return not is_watched and (tracks_tangents() or torch.is_inference_mode_enabled())


def compile_with(function: Any, backend: Any) -> Any:
    """`torch.compile`, as one graph in which only `with_dynamic_sizes` makes a size symbolic.

    Dynamo keeps its graphs, and whether to skip a function, with the code. So this copies that.
    """
    copy = types.FunctionType(function.__code__.replace(), dict(function.__globals__))
    return sys.modules[DYNAMO].optimize(backend, nopython=True, dynamic=False)(copy)


@contextmanager
def with_dynamic_sizes(marks: Sequence[tuple[Tensor, Sequence[int]]]) -> Iterator[None]:
    """Around a call of what `compile_with` made. Neither marks nor settings outlast it."""
    dynamo: Any = sys.modules[DYNAMO]
    settings = [(sys.modules[home], name) for home, name in _SWITCHED_OFF]
    changed = [(config, name, old) for config, name in settings if (old := getattr(config, name))]
    # Since torch 2.13, nothing is compiled within a call that has run its one whole graph.
    set_count = getattr(dynamo.eval_frame, "set_fullgraph_compiled_frame_count", int)
    count, before = set_count(-1), [set(vars(x)) for x, _ in marks]
    try:
        for config, name, _ in changed:
            setattr(config, name, False)
        for x, dims in marks:
            for dim in dims:
                dynamo.maybe_mark_dynamic(x, dim)
        yield
    finally:
        set_count(-1), set_count(count)
        for config, name, old in changed:
            setattr(config, name, old)
        for (x, _), names in zip(marks, before, strict=True):
            for name in vars(x).keys() - names:
                del vars(x)[name]


def allow_more_passes(result: Tensor) -> None:
    """A graph that was compiled with no donated buffers still has to be told that it has none."""
    facts = getattr(function_of(result.grad_fn), "metadata", None)
    if facts is not None and facts.bw_donated_idxs is None:
        facts.bw_donated_idxs = []


def describe_break(error: Any) -> str:
    """Where and why Dynamo has given up."""
    if isinstance(error, sys.modules[DYNAMO].exc.FailOnRecompileLimitHit):
        return "it has reached its limit of graphs for one function"
    frames = [x for x in getattr(error, "real_stack", None) or () if not is_library(x.filename)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    return place + str(error).strip().partition("\n")[0]


class Captured(NamedTuple):
    """What Dynamo knows of a call beyond its graph."""

    changed: list[str]  # The objects from before the call that it changes.
    draws: bool  # Whether it draws from Python's `random`.
    codes: list[types.CodeType]
    sources: set[tuple[str, Any, str]]  # An expression, its key in its owner, and the owner's.
    scope: tuple[Any, Any]  # The globals and locals of those expressions.


def captured() -> Captured:
    """For a backend that Dynamo is calling."""
    dynamo: Any = sys.modules[DYNAMO]
    output = dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    effects, sources = output.side_effects, set[tuple[str, Any, str]]()
    changed = []
    for own in effects._get_modified_vars():
        if type(own.mutation_type).__name__.endswith("Existing"):
            stores = effects.store_attr_mutations.get(own, {})
            names = [name for name, new in stores.items() if not _is_put_back(own, name, new)]
            is_container = isinstance(getattr(own, "value", None), (list, dict, set, deque))
            changed += [_described(own, names)] if names or is_container or not stores else []
    changed += ["a hook"] * bool(effects.tensor_hooks or output.backward_state)
    for guard in output.guards:
        source = guard.originating_source
        for absent in (getattr(guard.create_fn, "keywords", None) or {}).values():
            sources |= {("None", absent, source.name)} if type(absent) is str else set()
        while hasattr(source, "base"):
            key = getattr(source, "member", None) or getattr(source, "index", None)
            sources.add((source.name, key if type(key) in (str, int) else None, source.base.name))
            source = source.base
    scope = output.global_scope, output.local_scope
    return Captured(changed, bool(output.random_calls), output.traced_code, sources, scope)


def _is_put_back(owner: Any, name: str, new: Any) -> bool:
    """Whether an attribute ends as it began. If so, Dynamo is made to guard how it began."""
    dynamo: Any = sys.modules[DYNAMO]
    old = getattr(getattr(owner, "value", None), "__dict__", {}).get(name, ...)
    if type(old) not in (bool, type(None)) or not isinstance(
        new, dynamo.variables.ConstantVariable
    ):
        return False
    source = dynamo.source.AttrSource(owner.source, name)
    dynamo.guards.install_guard(source.make_guard(dynamo.guards.GuardBuilder.CONSTANT_MATCH))
    return new.value is old


def _described(variable: Any, attributes: Any) -> str:
    value = getattr(variable, "value", None)
    kind = (
        type(variable).__name__.removesuffix("Variable") if value is None else type(value).__name__
    )
    return "".join(f"{name!r} of " for name in list(attributes)[:1]) + f"a {kind}"


def guarded_value(name: str, globals_: Any, locals_: Any) -> Any:
    names = sys.modules[DYNAMO].guards._get_closure_vars()
    return eval(name, {"G": globals_, "L": locals_}, names)


def example_value(node: Any) -> Any:
    return node.meta.get("example_value")


def _shapes() -> Any:
    return sys.modules["torch.fx.experimental.symbolic_shapes"]


def expression(size: Any) -> Any:
    """A symbolic number as a constant, or else as Python code for `formula_names`."""
    if not hasattr(size, "node"):
        return size
    found = size.node.expr
    if found.free_symbols:
        return str(found) if found.is_Symbol else _shapes().PythonPrinter().doprint(found)
    return size.node.pytype(found)


def formula_names() -> dict[str, Any]:
    return dict(_shapes().SYMPY_INTERP)


def symbol_of(size: Any) -> str | None:
    """The name that an input's size was given, whatever it has been found equal to since."""
    return str(size.node._expr) if hasattr(size, "node") and size.node._expr.is_Symbol else None


def hint(value: Any) -> Any:
    """A number of the type that a symbolic one has. Anything else stays as it is."""
    return value.node.pytype(1) if hasattr(value, "node") else value


def symbols_in(value: Any) -> set[str]:
    return set(map(str, value.node._expr.free_symbols)) if hasattr(value, "node") else set()


def assumed_symbols(fake: Any) -> set[str]:
    """Those that Dynamo has assumed something of, or has made up for a value of a tensor."""
    environment = fake.fake_mode.shape_env
    guarded = [x for guard in environment.guards for x in guard.expr.free_symbols]
    unknown = [x for x in environment.var_to_range if str(x).startswith(("u", "zu"))]
    return set(map(str, [*guarded, *unknown, *environment.replacements]))


def guard_on(sizes: Sequence[Any]) -> Callable[[Sequence[int]], bool]:
    """A test of all that has been assumed of the inputs' symbolic sizes."""
    symbolic = [size for size in sizes if hasattr(size, "node")]
    if not symbolic:
        return lambda values: list(values) == list(sizes)
    environment = symbolic[0].node.shape_env
    code = environment.produce_guards_expression(sizes, ignore_static=False) or "True"
    compiled = compile(code, "<guards>", "eval")
    return lambda values: bool(environment.evaluate_guards_expression(compiled, values))


def is_surely_contiguous(fake: Tensor) -> bool:
    step = 1
    for size, stride in zip(fake.shape[::-1], fake.stride()[::-1], strict=True):
        if expression(size) != 1 and expression(stride) != expression(step):
            return False
        step = step * size
    return True


def is_plain_fake(value: Any) -> bool:
    is_fake = type(value) is torch._subclasses.FakeTensor
    return is_fake and value.layout is torch.strided and not (value.is_conj() or value.is_neg())


@contextmanager
def faking(fakes: Sequence[Any]) -> Iterator[None]:
    """Run ops on Dynamo's fake tensors. A dispatch mode then sees composite ops whole."""
    functions: Any = torch._C
    mode = next(x.fake_mode for x in fakes if hasattr(x, "fake_mode"))
    caches = torch.is_autocast_cache_enabled()  # A cached cast would be missing from the trace.
    try:
        torch.set_autocast_cache_enabled(False)
        with mode, functions._AutoDispatchBelowADInplaceOrView():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


def untraced() -> Any:
    """Within a dispatch mode that has entered itself again, leave it."""
    return torch.utils._python_dispatch._pop_mode_temporarily()


def with_symbolic_kernels() -> Any:
    """Some of ATen's shape functions take symbolic sizes only in their Python form."""
    return sys.modules["torch._dispatch.python"].enable_python_dispatcher()


def parameters(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def with_defaults(op: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    rest = op._schema.arguments[len(args) :]
    return (*args, *(argument.default_value for argument in rest if not argument.kwarg_only))


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    given = dict(zip(parameters(op), args, strict=False), **kwargs)
    return [
        given.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write
    ]


def out_of_place(op: Any) -> Any:
    """The op of ATen's that returns what this one writes to its first argument."""
    name = op.overloadpacket.__name__
    pure = {"__iand__": "bitwise_and", "__ior__": "bitwise_or"}.get(name, name[:-1])
    packet = getattr(torch.ops.aten, pure, None) if name.endswith("_") else None
    return getattr(packet, op._overloadname, None) if op.namespace == "aten" else None
