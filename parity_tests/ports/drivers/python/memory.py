"""This counts, exactly, what this process keeps alive of torch's."""

import gc

import torch


def count() -> dict[str, int]:
    gc.collect()
    tensors, nodes, storages, optimizers = [], [], {}, 0
    for held in gc.get_objects():
        kind = type(held)
        if issubclass(kind, torch.Tensor):
            tensors.append(held)
        elif issubclass(kind, torch.UntypedStorage):
            storages[held.data_ptr()] = held.nbytes()
        elif issubclass(kind, torch.optim.Optimizer):
            optimizers += 1
        elif "next_functions" in vars(kind):
            nodes.append(held)
    for tensor in tensors:
        nodes.append(tensor.grad_fn)
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes()
    # One tensor can hold the graphs of any number of steps.
    graph = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in graph:
            graph.add(node)
            nodes += (following for following, _ in node.next_functions)
    return {
        "tensors": len(tensors),
        "graph nodes": len(graph),
        "optimizers": optimizers,
        "bytes": sum(storages.values()),
    }
