"""Switching the fusion pass on and off."""

import contextvars
from typing import Any

# What each open `enable` found. Inductor's settings belong to a thread's context, so this does too.
_found: contextvars.ContextVar[tuple[tuple[Any, bool], ...]] = contextvars.ContextVar("dvm_patch", default=())


def _passes(setting: Any) -> list[Any]:
    return list(setting) if isinstance(setting, list | tuple) else [] if setting is None else [setting]


class DvmGraphFusionPatch:
    """While enabled, Inductor hands each fusible group to the VM as one opaque call.

    It applies to graphs that this thread compiles, backward included. It nests, and it runs after
    a post-grad pass of your own.
    """

    @staticmethod
    def enable() -> None:
        from .fusion_pass import FUSION_PASS, autograd_config, inductor_config

        setting = inductor_config.post_grad_custom_post_pass
        _found.set((*_found.get(), (setting, autograd_config.force_non_lazy_backward_lowering)))
        if FUSION_PASS not in _passes(setting):
            inductor_config.post_grad_custom_post_pass = [*_passes(setting), FUSION_PASS]
        # Otherwise the backward would be compiled at its first use, when the patch may be gone.
        autograd_config.force_non_lazy_backward_lowering = True

    @staticmethod
    def disable() -> None:
        """Undo the latest `enable`, if there is one."""
        if not _found.get():
            return
        from .fusion_pass import FUSION_PASS, autograd_config, inductor_config

        *outer, (setting, autograd_config.force_non_lazy_backward_lowering) = _found.get()
        _found.set(tuple(outer))
        if FUSION_PASS not in _passes(setting):
            others = [
                each
                for each in _passes(inductor_config.post_grad_custom_post_pass)
                if each is not FUSION_PASS
            ]
            inductor_config.post_grad_custom_post_pass = setting if others == _passes(setting) else others

    def __enter__(self) -> "DvmGraphFusionPatch":
        self.enable()
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()
