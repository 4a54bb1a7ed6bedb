"""A YAML parser with limits on depth and expanded size, which keeps names such as `01` and `1.10` as text."""

import copy
import re
import textwrap
from functools import partial
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import Composer, MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from shards.errors import UserError

MAX_DEPTH = 16
MAX_VALUES = 25_000
MAX_CHARACTERS = 2**20

# Keys whose values are text, however they look, with the `grid` or `choice` of a study's axis.
_TEXT_KEY = re.compile(
    r"(^|\.)(arch|init|data\.(source|category|layout|ignore)|datasets(\.(source|category|layout|ignore))?"
    r"|wandb\.(mode|project|entity|group|name|job_type|tags)|model\.\w+_weights)(\.(grid|choice))?$"
)
_SYNTAX_ERROR_HINTS = {
    r"^ *\t": "is indented with a tab; use spaces",
    "\N{NO-BREAK SPACE}": "has a no-break space; type a plain space",
    "^```": "is a Markdown code fence; delete it",
}
_TAG_PREFIX = "tag:yaml.org,2002:"


class _LimitError(Exception):
    pass


def normalize_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def is_text_key(key: str) -> bool:
    return _TEXT_KEY.search(normalize_key(key)) is not None


def parse_yaml(text: str, origin: object, root_key: str = "") -> Any:
    """Parse a YAML 1.2 document, the value of `root_key`. Errors start with `origin`, which is a file or a flag."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = partial(_LimitedComposer, root_key=root_key)  # type: ignore[assignment]
    yaml.max_depth = MAX_DEPTH
    try:
        return yaml.load(text)
    except MaxDepthExceededError:
        raise UserError(f"{origin}: the YAML is nested more than {MAX_DEPTH} levels deep.") from None
    except _LimitError as error:
        raise UserError(f"{origin}: the YAML has more than {error}, with its aliases expanded.") from None
    except (YAMLError, ValueError, LookupError, TypeError, AssertionError) as error:  # what ruamel's constructors raise
        raise UserError(_describe_error(error, text, origin)) from None


def _describe_error(error: Exception, text: str, origin: object) -> str:
    mark = getattr(error, "problem_mark", None)
    location = f"{origin}, line {mark.line + 1}" if mark else origin
    cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
    message = f"{location}: not valid YAML ({textwrap.shorten(cause, 200)})."
    for pattern, advice in _SYNTAX_ERROR_HINTS.items():
        if match := re.search(pattern, text, re.MULTILINE):
            line_number = text.count("\n", 0, match.start()) + 1
            return f"{message} Line {line_number} {advice}."
    return message


class _LimitedComposer(Composer):
    """Returns a tree without aliases, in which the scalars that are text have the string tag."""

    def __init__(self, loader: Any, root_key: str) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self._root_key = root_key
        self._value_count = self._character_count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._count_value("")  # stops a long file before it is parsed whole
        return super().compose_node(parent, index)

    def compose_document(self) -> Node:
        root = super().compose_document()
        self._value_count = 0
        return self._expand_node(root, self._root_key, depth=1)

    def _count_value(self, text: str) -> None:
        self._value_count += 1
        self._character_count += len(text)
        if self._value_count > MAX_VALUES:
            raise _LimitError(f"{MAX_VALUES:,} values")
        if self._character_count > MAX_CHARACTERS:
            raise _LimitError(f"{MAX_CHARACTERS:,} characters")

    def _expand_node(self, node: Node, key: str, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise MaxDepthExceededError
        self._count_value(node.value if isinstance(node, ScalarNode) else "")
        node = copy.copy(node)
        if isinstance(node, MappingNode):
            node.value = [self._expand_entry(name, value, key, depth + 1) for name, value in node.value]
        elif isinstance(node, SequenceNode):
            node.value = [self._expand_node(item, key, depth + 1) for item in node.value]
        elif _is_text(node, key):
            node.tag = f"{_TAG_PREFIX}str"
        return node

    def _expand_entry(self, name: Node, value: Node, parent_key: str, depth: int) -> tuple[Node, Node]:
        name = self._expand_node(name, "", depth)
        is_merge = name.tag == f"{_TAG_PREFIX}merge"
        key = parent_key if is_merge else f"{parent_key}.{str(name.value)[:100]}"
        return name, self._expand_node(value, key, depth)


def _is_text(scalar: Node, key: str) -> bool:
    match str(scalar.tag).removeprefix(_TAG_PREFIX):
        case "timestamp" | "value":  # no key takes a date
            return True
        case "int" if re.fullmatch(r"0[0-9_]+", scalar.value):  # a numeric key reads this text as a decimal number
            return True
        case "int" | "float" | "bool":
            return is_text_key(key)
        case _:
            return False
