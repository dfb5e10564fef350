"""Reading a file of options."""

import re
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from ekiden.core.errors import StartupError


class _Loader(yaml.SafeLoader):
    """Without YAML's two ways of misreading a file in silence: a key given twice, and 064 as an octal number."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} gives {key.value!r} a second time")
                seen.add(key.value)
        return node

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if re.fullmatch(r"\d+", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            values = load_yaml(file, str(path))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(values, dict | None):
        raise StartupError(f"{path} must hold lines of the form 'key: value'")
    return values or {}


def load_yaml(source: str | BinaryIO, name: str) -> Any:
    try:
        return yaml.load(source, _Loader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise StartupError(f"cannot read {name}: {' '.join(str(error).split())}") from None
