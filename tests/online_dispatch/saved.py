"""Saved runs."""

from pathlib import Path

from online_dispatch._store.reader import open_run

SAMPLES = Path(__file__).with_name("samples")


def saved_calls(path):
    return [call for rank in open_run(path) for call in rank.calls()]
