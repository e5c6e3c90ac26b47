"""The state of torch's default generators."""

from collections.abc import Iterable

import torch


class RandomState:
    """The CPU's, and that of these devices. Reading it does not wait for a device."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self.devices = [
            device for device in devices if hasattr(getattr(torch, device.type, None), "get_rng_state")
        ]
        self.states = {"cpu": torch.get_rng_state()}
        self.states |= {str(each): getattr(torch, each.type).get_rng_state(each) for each in self.devices}

    def restore(self) -> None:
        torch.set_rng_state(self.states["cpu"])
        for device in self.devices:
            getattr(torch, device.type).set_rng_state(self.states[str(device)], device)

    def take(self, states: dict[str, torch.Tensor]) -> None:
        """From another process, which may have had another device of the same type."""
        by_type = {name.partition(":")[0]: state for name, state in states.items()}
        self.states = {name: by_type.get(name.partition(":")[0], own) for name, own in self.states.items()}

    def is_current(self) -> bool:
        now = RandomState(self.devices).states
        return all(torch.equal(state, now[name]) for name, state in self.states.items())
