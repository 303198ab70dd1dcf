"""JSON, validated YAML and safetensors."""

import json
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from distmono.core.errors import InputError
from distmono.core.limits import ALIASED, NESTING
from distmono.files.storage import about, decoded, parsing, read_bytes, shown, write_bytes

if TYPE_CHECKING:
    from torch import Tensor

    from distmono.core.settings import Checked


def read_json(path: str) -> Any:
    with parsing(path, "JSON"):
        return parse_json(read_bytes(path), shown(path))


def parse_json(text: str | bytes, what: str) -> Any:
    """Parse JSON that is not nested too deeply. Text that is not JSON raises `ValueError`."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise InputError(f"{what} has over {NESTING.most} {NESTING.unit}, the limit") from None
    depth, level = 0, [value]
    while containers := [one for one in level if isinstance(one, list | dict)]:
        depth += 1
        NESTING.check(depth, what)
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return value


def write_json(path: str, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_tensors(path: str) -> "dict[str, Tensor]":
    from safetensors.torch import load

    with parsing(path, "a safetensors file"):
        return load(read_bytes(path))


def write_tensors(path: str, tensors: "Mapping[str, Tensor]") -> None:
    from safetensors.torch import save

    # safetensors refuses views and shared memory, and would drop a pending conjugation.
    own = {
        name: t.detach().cpu().resolve_conj().contiguous().clone() for name, t in tensors.items()
    }
    write_bytes(path, save(own))


class _Expansion(NamedTuple):
    """The size that a YAML node would have with every alias in it written out."""

    depth: int
    characters: int


class _Loader(yaml.SafeLoader):
    """Safe YAML, in which a key may not repeat, and nesting and aliases have limits.

    An alias costs the parser nothing, but whoever walks the result meets every repetition.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._aliased = 0
        self._finished: dict[yaml.Node, _Expansion] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        place = f"the text up to line {event.start_mark.line + 1}"
        if isinstance(event, yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            if node not in self._finished:
                problem = f"the alias *{event.anchor} lies inside the value that it names"
                mark: Any = event.start_mark
                raise yaml.MarkedYAMLError(None, None, problem, mark)
            self._aliased += self._finished[node].characters
            ALIASED.check(self._aliased, place)
            NESTING.check(self._depth + self._finished[node].depth, place)
            return node
        if isinstance(event, yaml.ScalarEvent):
            node = super().compose_node(parent, index)
            self._finished[node] = _Expansion(0, 1 + len(node.value))
            return node
        self._depth += 1
        NESTING.check(self._depth, place)
        node = super().compose_node(parent, index)
        self._depth -= 1
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            children = [child for pair in node.value for child in pair]
        parts = [self._finished[child] for child in children]
        self._finished[node] = _Expansion(
            depth=1 + max((part.depth for part in parts), default=0),
            characters=1 + sum(part.characters for part in parts),
        )
        return node

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """Parse a number, unlike YAML 1.1, which reads 010 as 8 and the range 1:30 as 90."""
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        return (
            int(node.value) if node.value.lstrip("+-").isdigit() else self.construct_yaml_int(node)
        )


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is repeated", key.start_mark)
            seen.add(key.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)

# YAML 1.1 reads 1e-8 as text, for want of a decimal point.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_settings(
    path: str, model: "type[Checked]", amend: Callable[[Any], Any] = dict
) -> "Checked":
    """Read YAML, and `amend` it, into a pydantic model. An unknown key at any depth is an error."""
    from distmono.core.settings import validated

    with parsing(path, "YAML"), about(path):
        try:
            settings = yaml.load(decoded(read_bytes(path)), _Loader)
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            problem = ", ".join(filter(None, (error.context, error.problem)))
            raise InputError(f"{shown(path)}{line}: {problem}") from error
    if not isinstance(settings, dict | None):
        raise InputError(f"{shown(path)} must hold `key: value` lines")
    with about(path):
        return validated(model, amend(settings or {}))
