"""The choice of a suite's cases."""

from collections.abc import Sequence

from distmono.core.errors import InputError


def chosen(asked: Sequence[str] | None, cases: Sequence[str]) -> Sequence[str]:
    """The cases that were asked for; by default all."""
    if strays := [case for case in asked or () if case not in cases]:
        raise InputError(f"unknown case {strays[0]!r}; there are {', '.join(cases)}")
    return asked or cases
