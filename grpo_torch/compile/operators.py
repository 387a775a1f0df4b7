"""Turns a function of records into a PyTorch operator, which takes and returns flat, named values."""

import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, ParamSpec, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str", Tensor: "Tensor"}


class _Node(NamedTuple):
    """A value's place in an operator's signature: a leaf with a schema type, or a record with fields."""

    name: str
    optional: bool
    schema_type: str = ""
    record: type | None = None  # None for a union, whose fields are its members
    fields: tuple[tuple[str, "_Node"], ...] = ()


def _describe(name: str, annotation: object, generic: object = None, optional: bool = False) -> _Node:
    """`generic` stands in for the type variable of the record that holds this value."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeVar):
        return _describe(name, generic, None, optional)
    if origin in (Union, types.UnionType):
        if len(records := [x for x in arguments if hasattr(get_origin(x), "_fields")]) > 1:
            variants = [_describe(f"{name}_{get_origin(x).__name__}", x, generic, True) for x in records]
            return _Node(name, True, "", None, tuple(("", variant) for variant in variants))
        return _describe(name, arguments[0], generic, optional or type(None) in arguments)
    if origin is tuple:  # of tensors. An operator cannot take None for a list, so an empty one stands for it
        return _Node(name, optional, "Tensor[]")
    kind = str if origin is Literal else origin or annotation
    assert isinstance(kind, type)
    if kind in _SCHEMA_TYPES:
        return _Node(name, optional, _SCHEMA_TYPES[kind] + "?" * optional)
    inner = arguments[0] if arguments else None
    if isinstance(inner, TypeVar) or any(isinstance(part, TypeVar) for part in get_args(inner)):
        inner = generic
    hints = get_type_hints(kind).items()
    return _Node(
        name, optional, "", kind, tuple((k, _describe(f"{name}_{k}", hint, inner, optional)) for k, hint in hints)
    )


def _leaves(node: _Node) -> list[_Node]:
    return [node] if node.schema_type else [leaf for _, field in node.fields for leaf in _leaves(field)]


def _flatten(node: _Node, value: object) -> list[object]:
    if node.schema_type:
        return [list(cast(Iterable[Tensor], value or ())) if node.schema_type == "Tensor[]" else value]
    if node.record is None:
        return [leaf for _, x in node.fields for leaf in _flatten(x, value if type(value) is x.record else None)]
    return [leaf for k, field in node.fields for leaf in _flatten(field, None if value is None else getattr(value, k))]


def _unflatten(node: _Node, values: Mapping[str, object]) -> object:
    if node.schema_type == "Tensor[]":
        return tuple(cast(Iterable[Tensor], values[node.name])) or None
    if node.schema_type:
        return values[node.name]
    if node.record is None:
        return ([x for _, member in node.fields if (x := _unflatten(member, values)) is not None] or [None])[0]
    fields = {k: _unflatten(field, values) for k, field in node.fields}
    return None if node.optional and all(x is None for x in fields.values()) else node.record(**fields)


def _unshared(outputs: list[object], inputs: tuple[object, ...]) -> Iterator[object]:
    """An operator's outputs must be contiguous and share storage with nothing."""
    taken = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, Tensor)}
    for x in outputs:
        if isinstance(x, Tensor):
            if x.untyped_storage().data_ptr() in taken or x.storage_offset() or not x.is_contiguous() or not x.numel():
                x = x.clone(memory_format=torch.contiguous_format)
            taken.add(x.untyped_storage().data_ptr())
        yield x


def operator(shapes: Callable[P, R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Registers a function as `grpo::<its name>`, with a schema that follows its annotations.

    A field such as `softmax.offset` becomes the argument `softmax_offset`. An operator can have no more than 64, so
    all tensors that may be None share one list. `shapes` takes the same arguments, and gives empty tensors like the
    function's results.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        hints = get_type_hints(function)
        result = _describe("result", hints.pop("return"))
        parameters = [_describe(name, hint) for name, hint in hints.items()]
        inputs, outputs = [leaf for node in parameters for leaf in _leaves(node)], _leaves(result)
        shares = [leaf.schema_type == "Tensor?" for leaf in inputs]
        listed, single = ([x for x, flag in zip(inputs, shares, strict=True) if flag is kind] for kind in (True, False))

        def run(implementation: Callable[..., R], tensors: list[object], *values: object) -> list[object]:
            named = {leaf.name: value for leaf, value in zip((*listed, *single), (*tensors, *values), strict=True)}
            return _flatten(result, implementation(*[_unflatten(node, named) for node in parameters]))

        def as_returned(values: list[object]) -> object:
            return tuple(values) if len(values) > 1 else values[0]

        signature = [", ".join(f"{leaf.schema_type} {leaf.name}" for leaf in side) for side in (single, outputs)]
        op = torch.library.custom_op(
            f"grpo::{function.__name__}",
            lambda *values: as_returned(list(_unshared(run(function, *values), (*values[0], *values[1:])))),
            mutates_args=(),
            schema="(Tensor?[] optional_tensors, {}) -> ({})".format(*signature),
        )
        op.register_fake(lambda *values: as_returned(run(shapes, *values)))

        def call(*arguments: object) -> object:
            leaves = [leaf for node, x in zip(parameters, arguments, strict=True) for leaf in _flatten(node, x)]
            tensors = [x for x, flag in zip(leaves, shares, strict=True) if flag]
            values = op(tensors, *[x for x, flag in zip(leaves, shares, strict=True) if not flag])
            values = values if len(outputs) > 1 else (values,)
            return _unflatten(result, {leaf.name: value for leaf, value in zip(outputs, values, strict=True)})

        return call  # type: ignore[return-value]

    return register
