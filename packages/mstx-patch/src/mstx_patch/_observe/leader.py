"""Which of several optimizers, or of several models, ends the steps."""

import weakref
from collections.abc import Callable
from typing import Any

TURNS_IF_LEADER_IS_GONE = 2
TURNS_IF_LEADER_IS_IDLE = 8


class Leader:
    """The first to take a turn leads. Another takes over after enough turns without one of the leader's."""

    def __init__(self) -> None:
        self.current: Callable[[], Any] = lambda: None
        self._chosen = False
        # By id, since an optimizer need not be hashable. The reference tells whether the id was used again.
        self.others: dict[int, tuple[weakref.ref[Any], int]] = {}

    def leads(self, candidate: object) -> bool:
        """Count a turn of `candidate`, and say whether it is the leader's."""
        leader = self.current()
        if self._chosen and candidate is not leader:
            self.others = {key: other for key, other in self.others.items() if other[0]() is not None}
            reference, turns = self.others.get(id(candidate), (weakref.ref(candidate), 0))
            if turns + 1 < (TURNS_IF_LEADER_IS_GONE if leader is None else TURNS_IF_LEADER_IS_IDLE):
                self.others[id(candidate)] = reference, turns + 1
                return False
        self.choose(candidate)
        return True

    def choose(self, leader: object) -> None:
        self.current, self._chosen = weakref.ref(leader), True
        self.others.clear()
