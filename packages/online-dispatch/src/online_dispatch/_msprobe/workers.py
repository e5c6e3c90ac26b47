"""Worker processes for `PtdbgDispatch`.

They are fresh interpreters on pipes. A fork is unsafe once a device is in use, and multiprocessing's
spawn would run the user's script again. The pickles pass only between these processes.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from .._intercept.processes import VARIABLE
from .._ops.evidence import Uncheckable
from .outcome import Outcome, Task, perform

_COMMAND = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with contextlib.suppress(EOFError, KeyboardInterrupt, BrokenPipeError):
        while True:
            task = pickle.load(sys.stdin.buffer)
            try:
                reply: Outcome | Uncheckable | None = perform(task)
            except Uncheckable as error:
                reply = error
            except Exception:
                reply = None  # The caller tries again itself, and reports what goes wrong.
            _send(replies, pickle.dumps(reply))


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(message)
    pipe.flush()


class Workers:
    def __init__(self, count: int) -> None:
        # They compute on the CPU alone: one thread each, and no device plugin.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        environment.pop(VARIABLE, None)
        command = [sys.executable, "-c", _COMMAND, *sys.path]
        self.processes = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            for _ in range(count)
        ]
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        for process in self.processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(count)

    def submit(self, task: Task) -> Future[Outcome | Uncheckable | None]:
        """The result is None if the worker could not do it, or has died."""
        return self._threads.submit(self._exchange, pickle.dumps(task))

    def _exchange(self, message: bytes) -> Outcome | Uncheckable | None:
        process = self._idle.get()
        assert process.stdin and process.stdout
        try:
            _send(process.stdin, message)
            reply: Outcome | Uncheckable | None = pickle.load(process.stdout)
            return reply
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        finally:
            self._idle.put(process)

    def close(self) -> None:
        self._threads.shutdown()
        for process in self.processes:
            # Closing its pipe would not end it while a forked data loader holds the pipe too.
            process.kill()
            process.communicate()
