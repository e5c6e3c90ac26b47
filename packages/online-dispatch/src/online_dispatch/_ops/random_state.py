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

    def is_current(self) -> bool:
        now = RandomState(self.devices).states
        return all(torch.equal(state, now[name]) for name, state in self.states.items())
