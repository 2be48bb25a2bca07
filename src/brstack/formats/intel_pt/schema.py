"""Reads the values in a bundle's description, with errors that name the key."""

import json
import re
from typing import Any

from brstack.formats import json_text
from brstack.model.errors import FormatError

_CONTAINERS: dict[type, str] = {dict: "an object", list: "a list"}


class JsonValue:
    """A JSON value, and the path that leads to it."""

    __slots__ = ("_name", "_path", "_value")

    def __init__(self, name: str, value: Any, path: str = "") -> None:
        self._name, self._value, self._path = name, value, path

    @classmethod
    def parse(cls, name: str, text: bytes) -> "JsonValue":
        try:
            return cls(name, json_text.load(text, name))
        except ValueError as error:
            raise FormatError(f"{name} is not valid JSON: {error}") from None

    def __bool__(self) -> bool:
        """Whether it is there. An optional key may also be null."""
        return self._value is not None

    def __getitem__(self, key: str) -> "JsonValue":
        value = self._typed(dict, "an object").get(key)
        return JsonValue(self._name, value, f"{self._path}.{key}".lstrip("."))

    def items(self) -> list["JsonValue"]:
        values = self._typed(list, "a list")
        return [
            JsonValue(self._name, each, f"{self._path}[{at}]") for at, each in enumerate(values)
        ]

    def text(self) -> str:
        try:
            return json_text.as_name(self._typed(str, "a string"))
        except ValueError:
            raise self.error("is too long, or has a character that no name can have") from None

    def integer(self, bits: int) -> int:
        return self._within(self._typed(int, "an integer"), bits)

    def address(self) -> int:
        """An integer, or one spelled in a string."""
        value = self._value
        if isinstance(value, str) and re.fullmatch(r"(?i)\s*(0x[0-9a-f]{1,32}|\d{1,32})\s*", value):
            return self._within(int(value, 16 if "x" in value.lower() else 10), 64)
        return self._within(self._typed(int, "an integer, or a decimal or hex string"), 64)

    def error(self, flaw: str) -> FormatError:
        return FormatError(f"{self._name}: {self._path or 'the bundle'} {flaw}")

    def _typed(self, kind: type, words: str) -> Any:
        if self._value is None:
            raise self.error(f"is missing: it must be {words}")
        if type(self._value) is not kind:
            found = _CONTAINERS.get(type(self._value)) or json.dumps(self._value)[:40]
            raise self.error(f"must be {words}, not {found}")
        return self._value

    def _within(self, value: int, bits: int) -> int:
        if not 0 <= value < 1 << bits:
            raise self.error(f"must be from 0 to {(1 << bits) - 1}, not {value!s:.40}")
        return value
