"""Converts frozen dataclasses to and from JSON values, checking their type annotations."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Hashable
from typing import Any, Literal, NoReturn, TypeVar, Union

T = TypeVar("T")
_Decoder = Callable[[Any], Any]
_PLAIN = frozenset((str, int, float, bool, type(None)))


class DecodeError(ValueError):
    """A JSON value does not have the shape of the record that it should hold."""


def encode(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {name: encode(getattr(value, name)) for name in value.__dataclass_fields__}
    return value


def decode(record: type[T], value: Any) -> T:
    """Builds `record` from a JSON value. Keys that it does not know are ignored."""
    return typing.cast(T, _decoder(typing.cast(Hashable, record), record.__name__)(value))


@functools.cache
def _decoder(hint: Any, where: str) -> _Decoder:
    """Builds a decoder once per annotation, as a thousand reports hold a million values."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)

    def refuse(value: Any) -> NoReturn:
        raise DecodeError(f"{where} holds an unexpected {type(value).__name__}")

    if hint is Any:
        return lambda value: value
    if hint is float:
        return lambda v: float(v) if type(v) in (int, float) and abs(v) < 2**1000 else refuse(v)
    if origin is Literal:
        return lambda value: value if value in arguments else refuse(value)
    if origin in (Union, types.UnionType):
        return _any_of(
            [_decoder(each, where) for each in arguments], type(None) in arguments, refuse
        )
    if origin is dict:
        item = _decoder(arguments[1], where)
        return lambda v: {k: item(x) for k, x in v.items()} if type(v) is dict else refuse(v)
    if origin is tuple and arguments[-1] is Ellipsis:
        item = _decoder(arguments[0], where)
        return lambda value: tuple(map(item, value)) if type(value) is list else refuse(value)
    if origin is tuple:
        items = [_decoder(each, where) for each in arguments]
        return lambda value: (
            tuple(item(each) for item, each in zip(items, value, strict=True))
            if type(value) is list and len(value) == len(items)
            else refuse(value)
        )
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _record(hint, where, refuse)
    return lambda value: value if type(value) is hint else refuse(value)


def _any_of(decoders: list[_Decoder], optional: bool, refuse: _Decoder) -> _Decoder:
    def decode_union(value: Any) -> Any:
        if value is None and optional:
            return None
        for decoder in decoders:
            try:
                return decoder(value)
            except DecodeError:
                continue
        refuse(value)

    return decode_union


def _record(record: type, where: str, refuse: _Decoder) -> _Decoder:
    hints = typing.get_type_hints(record)
    fields = {name: _decoder(hint, f"{where}.{name}") for name, hint in hints.items()}

    def decode_record(value: Any) -> Any:
        if type(value) is not dict:
            refuse(value)
        given = {name: fields[name](item) for name, item in value.items() if name in fields}
        try:
            return record(**given)
        except TypeError as error:
            raise DecodeError(f"{where} lacks a key: {error}") from None

    return decode_record
