"""Describing what users can reach, for the tests that pin it. It imports no package of ours."""

import argparse
import inspect


def public_names(thing, inherited_from=object):
    return {name for name in dir(thing) if not name.startswith("_")} - set(dir(inherited_from))


def signature(function):
    """Names, kinds and defaults, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def commands(parser, name=""):
    """Each command's flags and operands, as one line. A flag with a value has `=` and any default."""
    assert not parser.allow_abbrev, f"{parser.prog}: a new flag would break abbreviations that people use"
    words, below = [], {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, command in action.choices.items():
                below |= commands(command, f"{name} {word}".strip())
        elif not action.option_strings:
            words.append(action.dest.upper())
        elif not isinstance(action, argparse._HelpAction):
            default = "" if action.default in (None, [], argparse.SUPPRESS) else action.default
            words.append("/".join(action.option_strings) + f"={default}" * (action.nargs != 0))
    return {name: " ".join(words)} | below
