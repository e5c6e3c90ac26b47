"""Saving and loading in one step."""

import torch
from torch import nn

import dvm_fusion


class Of(nn.Module):
    """A module whose forward is this function. It takes the module first."""

    def __init__(self, function, **tensors):
        super().__init__()
        self.forward = function.__get__(self)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


def reloaded(path, model, args, kwargs=None, dynamic=None, options=None):
    dvm_fusion.save(torch.export.export(model, args, kwargs, dynamic_shapes=dynamic), path, options)
    return dvm_fusion.load(path)
