"""What `fallback()` makes: the CPU's results for some ops, with no checking."""

import math
from typing import Any

from ._config import Config
from ._console import say
from ._errors import InputError
from ._intercept.fallback import Fallback
from ._intercept.mode import CheckingMode
from ._intercept.selection import Patterns, Selection, op_patterns, unmatched_ops


class Unchecked(CheckingMode):
    def __init__(self, ops: Patterns, *, quiet: bool) -> None:
        self._ops = op_patterns(ops)
        self._replacing = Fallback(self._ops)
        if self._replacing.on_failure or not self._ops:
            raise InputError("without checking, no call is known to have failed: name the ops that fall back")
        super().__init__(Selection(steps=()), Config(), math.inf, self._replacing)
        self._quiet = quiet
        self._counts_steps = False

    def _invitation_settings(self) -> dict[str, Any] | None:
        return {"fallback": self._ops}

    def _open(self) -> None:
        pass

    def _close(self) -> None:
        seen = {*self._replacing.replaced, *self._replacing.missed}
        notes = self._replacing.notes()
        # A miss or a misspelt name leaves a wrong kernel in use, so even a quiet run says so.
        for note in [
            *notes[self._quiet and bool(self._replacing.replaced) :],
            *unmatched_ops("fallback", self._ops, seen),
        ]:
            say(f"online-dispatch: {note}")
