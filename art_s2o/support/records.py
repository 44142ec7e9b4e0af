"""Typed records that are stored as JSON, with their kind and format version."""

from collections.abc import Iterator, MutableMapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_serializer

from art_s2o.support import store


class Record:
    """The base of a dataclass that is saved to a file, and checked against its types when it is loaded."""

    kind: ClassVar[str]
    version: ClassVar[int] = 1

    def save(self, path: store.StrPath, **replaced: object) -> None:
        """Write it as JSON, whole or not at all. docs/formats.md lists the keys."""
        fields = TypeAdapter(type(self)).dump_python(self, warnings=False)
        store.write_json(path, {"format": self.kind, "format_version": self.version} | fields | replaced)

    @classmethod
    def load(cls, path: store.StrPath, **unstored: object) -> Self:
        """Read what :meth:`save` wrote, in this release or an earlier one. Any other file raises ``ValueError``."""
        fields = store.read_json(path)
        if not isinstance(fields, dict) or fields.get("format") != cls.kind:
            raise ValueError(f"{path} is not an {cls.kind} file")
        if (found := fields.get("format_version")) not in range(1, cls.version + 1):
            raise ValueError(
                f"{path} has format version {found}, and this art_s2o reads {cls.version}; upgrade art_s2o"
            )
        try:
            return TypeAdapter(cls).validate_python(fields | unstored)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(f"{path} is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None


class Keyed(BaseModel, MutableMapping[str, Any]):
    """Part of a record. Its fields are attributes, and by key they are the plain values that its file holds.

    A field that was never set, as in a file of an earlier release, is no key.
    """

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    @model_serializer(mode="wrap")
    def _as_set(self, dump: Any) -> store.State:
        return {name: value for name, value in dump(self).items() if name in self.model_fields_set}

    def __getitem__(self, key: str) -> Any:
        return self.model_dump(include={key}, warnings=False)[key]

    def __setitem__(self, key: str, value: object) -> None:
        setattr(self, key, value)

    def __delitem__(self, key: str) -> None:
        self.model_fields_set.remove(key)

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self.model_dump(warnings=False))

    def __len__(self) -> int:
        return len(self.model_fields_set)
