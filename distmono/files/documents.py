"""JSON, validated YAML and safetensors."""

import json
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import yaml

from distmono.core.errors import InputError
from distmono.files.storage import about, decoded, parsing, read_bytes, shown, write_bytes

if TYPE_CHECKING:
    from torch import Tensor

    from distmono.core.settings import Checked


def read_json(path: str) -> Any:
    with parsing(path, "JSON"):
        return json.loads(read_bytes(path))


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


class _Loader(yaml.SafeLoader):
    """Safe YAML in which a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is repeated", key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """Parse a number, unlike YAML 1.1, which reads 010 as 8 and the range 1:30 as 90."""
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        return (
            int(node.value) if node.value.lstrip("+-").isdigit() else self.construct_yaml_int(node)
        )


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

    with parsing(path, "YAML"):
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
