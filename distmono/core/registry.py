"""Registries of experts, problems and accelerators by name, which users can extend."""

import difflib
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Generic, TypeVar

from distmono.core.errors import InputError

Member = TypeVar("Member")


class Registry(Generic[Member]):
    """A lookup by name among built-in members, added ones and the entry points of `group`.

    Files hold only names, so they can never name code that the user did not install or add.
    """

    def __init__(self, what: str, group: str, built_in: Mapping[str, Member]) -> None:
        self._what, self._group, self.built_in = what, group, built_in
        self.added: dict[str, Member] = {}

    def add(self, name: str, member: Member) -> None:
        if name in self.built_in or name == "auto":
            raise InputError(f"the {self._what} {name!r} is built in; choose another name")
        self.added[name] = member

    def __getitem__(self, name: str) -> Member:
        known = {**self.built_in, **self.added}
        if name in known:
            return known[name]
        installed = entry_points(group=self._group)
        if name in installed.names:
            return installed[name].load()
        names = [*known, *installed.names]
        close = "".join(f" (did you mean {n}?)" for n in difflib.get_close_matches(name, names, 1))
        raise InputError(
            f"unknown {self._what} {name!r}{close}; there are {', '.join(names)}. "
            f"Register your own first, or install it as an entry point in {self._group}"
        )
