"""Loads YAML for the trainer's and the agents' config files."""

import re
from typing import Any

import yaml

__all__ = ["load_yaml"]

_JSON_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}
_AS_JSON = {None: [(f"tag:yaml.org,2002:{tag}", re.compile(rf"(?:{text})\Z")) for tag, text in _JSON_SCALARS.items()]}


def load_yaml(content: str | bytes, *, as_json: bool = False) -> Any:
    """Parses YAML as `yaml.safe_load` does, but a key that is given twice is an error too.

    `as_json` reads plain scalars as JSON would. YAML 1.1 takes `1e-5` for text, `no` for false and `010` for eight.
    """
    return yaml.load(content, _JsonLoader if as_json else _Loader)


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Checked while composing: construction copies merged keys into a mapping, where an override looks repeated.
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


class _JsonLoader(_Loader):
    yaml_implicit_resolvers: dict[Any, Any] = _AS_JSON
