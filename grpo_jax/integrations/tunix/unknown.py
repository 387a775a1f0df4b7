"""Finds the arguments and fields that are in use, but whose meaning the adapter does not know."""

import dataclasses
from collections.abc import Collection, Mapping


def _in_use(value: object, default: object) -> bool:
    if value is None or value is default:
        return False
    return not (isinstance(value, (int, float, str)) and isinstance(default, (int, float, str)) and value == default)


def unknown_arguments(given: Mapping[str, object], known: Collection[str], defaults: Mapping[str, object]) -> list[str]:
    return [name for name, value in given.items() if name not in known and _in_use(value, defaults.get(name))]


def unknown_fields(record: object, usual: type, also_known: Collection[str] = ()) -> list[str]:
    """The known fields are those that Tunix declares, for the record's class or for the `usual` one."""
    tunix_classes = [cls for cls in (*type(record).__mro__, usual) if cls.__module__.startswith("tunix.")]
    known = {field.name for cls in tunix_classes if dataclasses.is_dataclass(cls) for field in dataclasses.fields(cls)}
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    names = [*(field.name for field in fields), *getattr(record, "__dict__", ())]
    given = {name: getattr(record, name, None) for name in names}
    return unknown_arguments(given, {*known, *also_known}, {field.name: field.default for field in fields})
