"""The state of all that the patch touches. This module does not import the package."""

import gc
import inspect
import sys
import types

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


def snapshot():
    owners = [
        torch,
        torch.serialization,
        torch.storage,
        torch.autograd,
        torch.autograd.profiler.profile,
        torch.nn.Module,
        torch.optim.SGD,
        torch.optim.Optimizer,
        sys.modules["torch.optim.optimizer"],
        dist.distributed_c10d,
        DataLoader,
        torch.utils.data.dataloader,
        torch.utils.data.dataloader._BaseDataLoaderIter,
    ]
    members = {(owner, name): value for owner in owners for name, value in vars(owner).items()}
    functions = [value for value in members.values() if type(value) is types.FunctionType]
    codes = [
        (function.__code__, inspect.unwrap(function).__code__)
        for function in functions
        if type(inspect.unwrap(function)) is types.FunctionType
    ]
    return {key: id(value) for key, value in members.items()}, codes, list(gc.callbacks), list(sys.meta_path)
