"""Quantisation: real = (stored - zero_point) * scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamkit._errors import ArgumentError
from streamkit.tensor._spec import bits_of, storage_of, type_name

_TYPES = ("int4", "uint4", "int8", "uint8", "int16", "uint16")
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Quant:
    """How integers stand for real values. `asymmetric`, `symmetric` and `fixed_point` make one.

    A batch's padding lanes hold 0, and not the zero point.

    Attributes:
        kind: Which of the three made it.
        dtype: "int4", "uint4", "int8", "uint8", "int16" or "uint16".
        scale: One step, rounded to float32; or a tuple, with one for each channel.
        zero_point: The stored value of 0.0; a tuple if `scale` is.
    """

    kind: Literal["asymmetric", "symmetric", "fixed_point"]
    dtype: str
    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]

    def __post_init__(self) -> None:
        centred = self.kind != "asymmetric"
        allowed = [name for name in _TYPES if not (centred and name.startswith("u"))]
        object.__setattr__(self, "dtype", type_name(f"Quant.{self.kind}", self.dtype, allowed))
        scales, zeros = _each(self.scale), _each(self.zero_point)
        low, high = (0, 0) if centred else self.limits
        least, most = float(_FLOAT32.tiny), float(_FLOAT32.max)
        if not scales or not all(isinstance(s, Real) and least <= float(s) <= most for s in scales):
            raise ArgumentError(f"Quant: scale must be above 0 in float32, not {self.scale!r}")
        if not all(isinstance(z, Integral) and low <= int(z) <= high for z in zeros):
            raise ArgumentError(
                f"Quant: zero_point must be an integer from {low} to {high}, "
                f"not {self.zero_point!r}"
            )
        if len(zeros) not in (1, len(scales)):
            raise ArgumentError(f"Quant: {len(zeros)} zero points do not fit {len(scales)} scales")
        scales = tuple(float(np.float32(scale)) for scale in scales)
        zeros = tuple(map(int, zeros)) * (len(scales) // len(zeros))
        single = np.ndim(self.scale) == 0
        object.__setattr__(self, "scale", scales[0] if single else scales)
        object.__setattr__(self, "zero_point", zeros[0] if single else zeros)

    @classmethod
    def asymmetric(
        cls, dtype: str, scale: float | Sequence[float], zero_point: int | Sequence[int]
    ) -> "Quant":
        """Affine quantisation. A sequence of scales makes it per-channel."""
        return cls("asymmetric", dtype, scale, zero_point)  # type: ignore[arg-type]

    @classmethod
    def symmetric(cls, dtype: str, scale: float | Sequence[float]) -> "Quant":
        """A signed type with a zero point of 0. As on NPUs, int8 then leaves out -128."""
        return cls("symmetric", dtype, scale, 0)  # type: ignore[arg-type]

    @classmethod
    def fixed_point(cls, dtype: str, fraction_bits: int) -> "Quant":
        """Dynamic fixed point: a signed type with a scale of 2 ** -fraction_bits."""
        if type(fraction_bits) is not int or abs(fraction_bits) > 126:
            raise ArgumentError(
                f"Quant: fraction_bits must be an integer from -126 to 126, not {fraction_bits!r}"
            )
        return cls("fixed_point", dtype, 2.0**-fraction_bits, 0)

    @property
    def channels(self) -> int | None:
        """The number of scales if it is per-channel, and else None."""
        return len(self.scale) if isinstance(self.scale, tuple) else None

    @property
    def storage(self) -> np.dtype[Any]:
        """The numpy type of quantised arrays. A 4-bit value takes a byte until `pack4`."""
        return storage_of(self.dtype)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest stored value."""
        count = 1 << bits_of(self.dtype)
        if self.dtype.startswith("u"):
            return 0, count - 1
        narrow = (self.kind, self.dtype) == ("symmetric", "int8")
        return -count // 2 + narrow, count // 2 - 1

    @property
    def clamp_range(self) -> tuple[Any, Any]:
        """`limits` minus the zero point: the steps from 0.0. Two tuples if it is per-channel."""
        low, high = (np.subtract(limit, self.zero_point).tolist() for limit in self.limits)
        return (low, high) if self.channels is None else (tuple(low), tuple(high))

    def select(self, channels: Sequence[int]) -> "Quant":
        """Return the quantisation of these channels, in this order."""
        if self.channels is None:
            return self
        scales, zeros = _each(self.scale), _each(self.zero_point)
        return replace(
            self,
            scale=tuple(scales[n] for n in channels),
            zero_point=tuple(zeros[n] for n in channels),
        )

    def quantize(self, array: ArrayLike, axis: int = -1) -> NDArray[Any]:
        """Divide by the scale in float32, round half to even, add the zero point, and saturate.

        That is ONNX's QuantizeLinear. NaN becomes the zero point. `axis` is the channels'.
        """
        with np.errstate(over="ignore"):
            values = np.asarray(array, np.float32)
            scale, zero = self._along(values, axis)
            steps = np.nan_to_num(np.rint(values / scale))
        return np.asarray(np.clip(steps + zero, *self.limits)).astype(self.storage)

    def dequantize(self, array: ArrayLike, axis: int = -1) -> NDArray[np.float32]:
        """Return the real values, as float32."""
        stored = np.asarray(array)
        scale, zero = self._along(stored, axis)
        return np.asarray((stored.astype(np.float32) - zero) * scale)

    def _along(self, array: NDArray[Any], axis: int) -> tuple[NDArray[Any], NDArray[Any]]:
        shape = [1] * array.ndim
        if self.channels is not None:
            if not -array.ndim <= axis < array.ndim or array.shape[axis] != self.channels:
                raise ArgumentError(
                    f"Quant: {self.channels} scales do not fit axis {axis} of shape {array.shape}"
                )
            shape[axis] = self.channels
        scale, zero = np.array(self.scale, np.float32), np.array(self.zero_point, np.float32)
        return scale.reshape(shape), zero.reshape(shape)


def _each(value: Any) -> tuple[Any, ...]:
    return tuple(value) if np.ndim(value) else (value,)
