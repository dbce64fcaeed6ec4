"""Gives each kind of case to its peer."""

from peers import episodes, extraction, training

_MODULES = {"episodes": episodes, "extract": extraction, "network": extraction, "train": training}


def measure(case, short):
    return _MODULES[case.kind].measure(case, short) if case.peer else {}
