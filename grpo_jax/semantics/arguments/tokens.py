"""Checks on the arguments that have a value for each token."""

from collections.abc import Mapping
from typing import Generic

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.validators import has_values, number
from grpo_jax.semantics.namespace import A, Framework, Shaped


class Tokens(Generic[A]):
    """Checks arguments that have a value for each token, and gives them a batch axis."""

    def __init__(self, xp: Framework[A], like: A, shape: tuple[int, ...], packed: bool) -> None:
        self.xp, self.like, self.shape, self.packed = xp, like, shape, packed

    def fits(self, shape: tuple[int, ...]) -> bool:
        own = (1, self.shape[-1])[-len(shape) :] if self.packed else self.shape  # a packed row may lack its batch axis
        return len(shape) == len(own) and shape == own

    def with_batch_axis(self, name: str, value: A, meaning: str) -> A:
        if not self.fits(value.shape):
            checks.require_shape(name, value, self.shape, meaning)
        return value if value.ndim == 2 else value[None]

    def floats(self, name: str, value: object) -> A | None:
        if value is None:
            return None
        values = self.xp.float32(self.xp.constant(checks.array(self.xp, name, value, "floating", self.like)))
        return self.with_batch_axis(name, values, "one value for each token")

    def mask(self, name: str, value: object, read: bool) -> A | None:
        if value is None:
            return None
        flags = checks.array(self.xp, name, value, "real", self.like)
        mask = self.with_batch_axis(name, self.xp.boolean(flags), "one flag for each token")
        if read:
            checks.check_mask(self.xp, name, flags)
        return mask

    def per_token_or_sequence(self, name: str, value: object, sequences: int) -> A | None:
        return None if value is None else self.xp.float32(self._constants(name, value, sequences))

    def _constants(self, name: str, value: object, sequences: int) -> A:
        values = self.xp.constant(checks.array(self.xp, name, value, "real", self.like))
        # Where N = B, a flat array is per token if the ids are flat too.
        if not checks.has_shape(values, self.shape):
            if checks.has_shape(values, (sequences,)):
                return values
            if checks.has_shape(values, (sequences, 1)):
                return values[:, 0]
        if not self.fits(values.shape):
            raise ValueError(
                f"{name} must have shape {list(self.shape)} (per token) or {[sequences]} (per sequence), "
                f"got {list(values.shape)}."
            )
        return values if values.ndim == 2 else values[None]

    def temperature(self, value: object, cu_seqlens: A | None, active: A | None, read: bool) -> A | float:
        """A scalar, or one for each token."""
        xp = self.xp
        if not has_values(value):
            return xp.schedulable(number("temperature", value, above=0.0), self.like)
        if value.ndim == 0:
            values = xp.coefficient(checks.array(xp, "temperature", value, "real"), self.like)
            if isinstance(values, float):
                return number("temperature", values, above=0.0)
        else:
            shape = (1, *self.shape)[-2:]
            sequences = shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
            values = xp.float32(self._constants("temperature", value, sequences))
            if values.ndim == 1 and cu_seqlens is not None:
                values = values[xp.searchsorted(xp.index(cu_seqlens)[1:-1], xp.arange(shape[1], values), "right")][None]
            values = xp.broadcast_to(values[:, None] if values.ndim == 1 else values, shape)
        if read:
            checks.check_temperature(xp, values, active)
        return values

    def extras(self, given: object, sequences: int, score_ids: Shaped | None) -> dict[str, A]:
        """In the order of their names. Numbers and floats become float32, and other dtypes stay.

        One that is shaped like the caller's `score_ids` comes back as `[B, T, K]`.
        """
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise TypeError(f"extras must be a dict from keyword names to arrays or numbers, got {given!r}.")
        xp, found = self.xp, {}
        for key in sorted(given):
            name, value = f"extras[{key!r}]", given[key]
            if isinstance(value, bool):
                found[key] = xp.boolean(xp.scalar(float(value), self.like))
            elif not has_values(value):
                found[key] = xp.scalar(number(name, value, finite=False), self.like)
            elif value.ndim == 0 and "float" in xp.dtype_name(checks.array(xp, name, value, "real")):
                found[key] = xp.scalar(xp.coefficient(value, self.like), self.like)
            elif value.ndim == 0:
                found[key] = xp.asarray(checks.array(xp, name, value, "real", self.like))
            else:
                if score_ids is not None and checks.has_shape(value, score_ids.shape):
                    values = xp.asarray(xp.constant(checks.array(xp, name, value, "real", self.like)))
                    values = values if values.ndim == 3 else values[None]
                elif value.ndim == 3:
                    raise ValueError(
                        f"{name} has three axes, {list(value.shape)}, so it must be shaped like score_ids."
                    )
                else:
                    values = xp.asarray(self._constants(name, value, sequences))
                found[key] = xp.float32(values) if "float" in xp.dtype_name(values) else values
        return found
