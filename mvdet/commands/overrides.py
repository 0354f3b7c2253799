"""Hydra overrides as users type them: paths need no quoting, and a mistake gets one line."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig, ListConfig, Node, OmegaConf, StringNode

from mvdet.errors import MvdetError


def schema_of(settings: type) -> DictConfig:
    """The typed config of a settings dataclass. Frozen ones would come out read-only, and refuse overrides."""
    schema = OmegaConf.structured(settings)
    for node in (schema, *(node for _, node in _walk(schema))):
        OmegaConf.set_readonly(node, None)
    return schema


def prepare(arguments: list[str], schema: DictConfig, configs: Path) -> list[str]:
    """The arguments with text values quoted, and `++` before the keys of open mappings such as `trainer`."""
    nodes = dict(_walk(schema))
    open_keys = tuple(f"{key}." for key, node in nodes.items() if OmegaConf.get_type(node) is dict)
    sweeping = bool({"-m", "--multirun"} & set(arguments))
    prepared = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or key.startswith(("-", "+", "~", "hydra")) or key == "preset" or (configs / key).is_dir():
            pass
        elif key.startswith(open_keys):
            argument = f"++{argument}"
        elif key not in nodes:
            guess = get_close_matches(key, nodes, 1, 0.5)
            raise MvdetError(
                f"unknown key {key}: " + (f"did you mean {guess[0]}?" if guess else "--help lists the keys")
            )
        elif isinstance(nodes[key], StringNode) and _is_plain_text(value, sweeping):
            argument = f"{key}={_quoted(value)}"
        elif _holds_text(nodes[key]) and (items := re.fullmatch(r"\[([^\[\]'\"]+)\]|(?!null$)([^\[\]'\",]+)", value)):
            argument = f"{key}=[{','.join(_quoted(item.strip()) for item in (items[1] or items[2]).split(','))}]"
        prepared.append(argument)
    return prepared


def explain(error: BaseException, command: str) -> str:
    """One line for what Hydra or OmegaConf says in several."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={choice} is unknown: use {', '.join(error.options)}"
    if isinstance(error, OverrideParseException):
        return f"cannot read {error.override!r}: write key=value, and a list as key=[a,b]"
    causes = [str(link).splitlines()[0].rstrip(".") for link in (error, error.__cause__) if link and str(link)]
    return f"{': '.join(causes)}; see `mvdet {command} --help`"


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _holds_text(node: Node) -> bool:
    return isinstance(node, ListConfig) and node._metadata.element_type is str


def _is_plain_text(value: str, sweeping: bool) -> bool:
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return not (quoted or value == "null" or (sweeping and "," in value and not Path(value).exists()))


def _walk(config: DictConfig, prefix: str = "") -> Iterator[tuple[str, Node]]:
    for key in config:
        node = config._get_node(key)
        if isinstance(node, Node):
            yield f"{prefix}{key!s}", node
        if isinstance(node, DictConfig) and not node._is_none():
            yield from _walk(node, f"{prefix}{key!s}.")
