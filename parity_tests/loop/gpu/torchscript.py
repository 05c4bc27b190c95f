"""This lets TorchScript run on the stand-in. Its interpreter would look for a driver at a move."""

from collections.abc import Callable
from typing import Any

import torch

from parity_tests.loop.gpu.places import HOST
from parity_tests.loop.patching import wrap


def install() -> None:
    torch._C._set_graph_executor_optimize(False)  # its own derivatives would miss our casts
    wrap(torch._C, "_jit_script_compile", _compile_function)
    wrap(torch.jit._recursive, "create_script_module_impl", _compile_module)


def _compile_function(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    function = original(*args, **kwargs)
    _keep_on_the_cpu(function.graph)
    return function


def _compile_module(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    module = original(*args, **kwargs)
    for name in module._c._method_names():
        _keep_on_the_cpu(module._c._get_method(name).graph)
    return module


def _keep_on_the_cpu(graph: Any) -> None:
    for node in graph.findAllNodes("aten::cuda"):
        node.output().replaceAllUsesWith(node.input())
        node.destroy()
    for node in graph.findAllNodes("aten::to"):
        if node.inputsAt(1).type() == torch._C.DeviceObjType.get():
            with graph.insert_point_guard(node):
                node.replaceInput(1, graph.insertConstant(HOST))
