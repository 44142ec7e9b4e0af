"""YAML within limits. A few hundred bytes of aliases can otherwise stand for gigabytes."""

from collections.abc import Hashable
from typing import Any

import yaml

MAX_BYTES, MAX_DEPTH, MAX_ALIASES = 2**16, 10, 16


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        keys = set()
        for key in (str(key.value).replace("-", "_") for key, _ in node.value):
            if key in keys:
                raise yaml.YAMLError(f"{key[:80]} is set twice")
            keys.add(key)
        return super().construct_mapping(node, deep)


def _check(text: bytes) -> None:
    if len(text) > MAX_BYTES:
        raise yaml.YAMLError(f"it is larger than {MAX_BYTES >> 10} KiB")
    open_anchors, aliases = list[str | None](), 0
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            open_anchors.append(event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            open_anchors.pop()
        elif isinstance(event, yaml.AliasEvent):
            aliases += 1
            if event.anchor in open_anchors:
                raise yaml.YAMLError(f"the alias {event.anchor} contains itself")
        if len(open_anchors) > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        if aliases > MAX_ALIASES:
            raise yaml.YAMLError(f"it has more than {MAX_ALIASES} aliases")


def read_yaml(text: bytes, name: str) -> Any:
    try:
        _check(text)
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"cannot read {name}: {' '.join(str(error).split())}") from None
