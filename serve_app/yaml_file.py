"""Reads a YAML file. Any fault in it is one line that says where."""

import re
from pathlib import Path
from typing import Any

import yaml

from replica.errors import SetupError

_QUOTED = re.compile(r" '[^<'][^']+'")  # the file's own text in a message, which may be a key


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML keeps the last of equal keys, so an entry with no dash would replace another."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[str]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                problem = "a field is given twice in one entry"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else "")
        return node


def read_yaml(path: str) -> Any:
    try:
        return parse_yaml(Path(path).read_bytes(), path)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def parse_yaml(raw: bytes, path: str, unique_keys: bool = False) -> Any:
    """The file is UTF-8, or UTF-16 with a byte-order mark, as Windows often saves it."""
    try:
        return yaml.load(raw, _UniqueKeyLoader if unique_keys else yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        reason = "this is not UTF-8 text. Save the file as UTF-8."
        raise SetupError(f"{path}, line {line}: {reason}") from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = _QUOTED.sub("", str(error.problem))
        raise SetupError(f"{path}{where}: this is not valid YAML: {problem}") from None
    except Exception:  # PyYAML lets its converters' errors through, as for a 13th month
        raise SetupError(f"{path}: a value is not valid for its YAML type: quote it") from None
