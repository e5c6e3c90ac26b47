"""The exceptions that users can meet."""

from ._records import Call


class InputError(ValueError):
    """A bad argument or file. The commands print its message without a traceback."""


class OpFailedError(RuntimeError):
    """Raised under `stop_on_failure`. `call` has failed, or has made NaN or inf that reach the loss."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.call = call


class DispatchException(Exception):
    """A bad argument to `PtdbgDispatch`."""

    INVALID_PARAMETER = 0

    def __init__(self, err_code: int, err_msg: str = "") -> None:
        super().__init__(err_code, err_msg)
        self.err_code = err_code
        self.err_msg = err_msg

    def __str__(self) -> str:
        return self.err_msg or "invalid parameter"
