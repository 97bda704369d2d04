"""Reads a `--config` file: YAML that maps flags, without their dashes, to values."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from surefoot.core.errors import ConfigError
from surefoot.options.values import Unquoted
from surefoot.system.textfiles import read_text


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, as in a flag. YAML would read 0123 as 83, and `no` as false."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            line, name = key.start_mark.line + 1, str(key.value)
            if name in seen:
                raise ConfigError(f"line {line}: {name} is set twice.")
            seen.add(name)
            if value.tag == "unquoted" and not value.value:  # Say, from an unset variable.
                raise ConfigError(f"line {line}: {name} has no value. Give one, or write null.")
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("<<$"), ["<"])
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("(~|null|Null|NULL)$"), "~nN")
_Loader.add_implicit_resolver("unquoted", re.compile(""), None)
_Loader.add_constructor("unquoted", lambda _, node: Unquoted(node.value))


def read_config(path: Path) -> list[tuple[int, str, Any]]:
    """Each entry's line, key and value."""
    text = read_text(path)
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None or root.value in ("", "null", "~"):
            return []
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError("line 1: It must hold lines such as `port: 8000`.")
        values = loader.construct_mapping(root, deep=True)
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a key.
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise ConfigError(f"{path}{line} is not valid YAML: {problem}.") from None
    except ConfigError as error:
        raise ConfigError(f"{path}, {error}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    lines = {key.value: key.start_mark.line + 1 for key, _ in root.value}
    return [(lines.get(key, 1), key, value) for key, value in values.items()]
