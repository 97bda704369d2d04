"""Reads a `--config` file: YAML that maps flags, without their dashes, to values."""

from pathlib import Path
from typing import Any

import yaml

from surefoot.core.errors import ConfigError
from surefoot.system.textfiles import read_text


def read_config(path: Path) -> list[tuple[int, str, Any]]:
    """Each entry's line, key and value."""
    try:
        loader = yaml.SafeLoader(read_text(path))
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{path} must hold lines such as `port: 8000`.")
        loader.flatten_mapping(root)
        return [
            (key.start_mark.line + 1, str(key.value), _value(loader, value, path))
            for key, value in root.value
        ]
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a key.
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise ConfigError(f"{path}{line} is not valid YAML: {problem}.") from None
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None


def _value(loader: yaml.SafeLoader, node: yaml.Node, path: Path) -> Any:
    """Scalars stay text, as in a flag. YAML would read the key 0123 as 83, and 1.10 as 1.1."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") and node.value else node.value
    if isinstance(node, yaml.SequenceNode) and all(
        isinstance(item, yaml.ScalarNode) for item in node.value
    ):
        return [item.value for item in node.value]
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if value.tag.endswith(":null") and not value.value:  # As a template leaves it.
            where = f"{path}, line {key.start_mark.line + 1}"
            raise ConfigError(f"{where}: {key.value} has no value. Give one, or write null.")
    return loader.construct_object(node, deep=True)
