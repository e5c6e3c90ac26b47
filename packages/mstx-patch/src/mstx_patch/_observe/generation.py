"""Timing a model's `generate`: when its first token came, and how many there were."""

import inspect
import threading
from time import perf_counter_ns as now
from typing import Any

import torch

from .._format import DEFAULT_DOMAIN, GENERATE, PHASE, event_head
from .._record.dynamo import never_compiled
from .._record.recorder import Label
from .._record.span import span_of
from .groups import GENERATIONS
from .intercept import Args, Keywords, Probe
from .steps import Steps

_PROMPTS = ("inputs", "input_ids", "idx", "input", "prompt", "tokens", "x")


class _Generation:
    """One call of `generate`."""

    def __init__(self, model: Any, prompt_length: int | None) -> None:
        self.model = model
        self.encodes = _has_encoder(model)
        self.calls = 0
        self.first_token: int | None = None
        self.first_own_call: int | None = None
        self._prompt_length = prompt_length
        self._label = Label(GENERATE, DEFAULT_DOMAIN, PHASE)
        self._span = span_of(self._label)
        self._start = now()

    @never_compiled
    def __enter__(self) -> None:
        self._span.__enter__()
        self._start = now()

    @never_compiled
    def __exit__(self, *_: object) -> None:
        self._span.__exit__(None, None, None)

    def returned(self, result: Any) -> None:
        sequences = getattr(result, "sequences", result)
        rows, length = 1, self.calls
        if _is_tokens(sequences):
            rows = len(sequences) if sequences.dim() == 2 else 1
            # One call may give several tokens, as with an assistant, and a compiled call is not seen.
            if self._prompt_length is not None and sequences.shape[-1] > self._prompt_length:
                length = sequences.shape[-1] - self._prompt_length
        elif isinstance(sequences, torch.Tensor) or not length:  # Images, say.
            return
        first = self.first_own_call or self.first_token
        details = {"sequences": rows, "length": length, "first_token": first and (first - self._start) / 1e3}
        self._label.head = event_head("X", GENERATE, PHASE, args=details)


def is_generate_method(member: object) -> bool:
    """One that yields its tokens returns before it has made any, so only its steps are timed."""
    if not inspect.isfunction(member):
        return False
    inner = inspect.unwrap(member)
    kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return not any(kind(inner) for kind in kinds)


def _has_encoder(model: object) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _is_tokens(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() in (1, 2) and not value.is_floating_point()


class Generations:
    def __init__(self, steps: Steps) -> None:
        self.probe = Probe(group=GENERATIONS, before=self._before, result=self._returned, cleanup=self._ended)
        self._steps = steps
        self._running: dict[int, _Generation] = {}

    def model_returned(self, model: torch.nn.Module) -> bool:
        """Whether this call made a token, if it was part of a generation. An encoder's did not."""
        generation = self._running.get(threading.get_ident())
        if generation is None:
            return True
        if generation.encodes and not hasattr(model, "generate"):
            return False
        generation.calls += 1
        if generation.first_token is None:
            generation.first_token = now()
        if generation.first_own_call is None and model is generation.model:
            generation.first_own_call = now()
        return True

    def _before(self, args: Args, keywords: Keywords) -> _Generation:
        if not self._steps.begun:
            self._steps.begin()
        prompt = next(filter(_is_tokens, [*args[1:2], *map(keywords.get, _PROMPTS)]), None)
        length = None if prompt is None else prompt.shape[-1]
        if _has_encoder(args[0]) and length is not None:
            # The result holds the decoder's start token in place of the prompt.
            length = None if "decoder_input_ids" in keywords else 1
        generation = self._running[threading.get_ident()] = _Generation(args[0], length)
        return generation

    def _returned(self, result: Any) -> None:
        if generation := self._running.get(threading.get_ident()):
            generation.returned(result)

    def _ended(self) -> None:
        self._running.pop(threading.get_ident(), None)
