"""Reads the `Transform` out of stages that a user gives as an argument."""

from stages._arguments import check_size
from stages.transform._specs import FormatSpec, ResizeSpec, Transform
from streamkit import ArgumentError


def transform_of(owner: str, stages: object) -> Transform:
    """Return what `Resize`, `Format` or `Resize | Format` does to each frame.

    A lone `Resize` gives uint8 RGB in NHWC. Batch sizes and device settings are left out.

    Raises:
        ArgumentError: `stages` is anything else, or cannot work. The message names `owner`.
    """
    match [getattr(stage, "_spec", None) for stage in _chained(stages)]:
        case [ResizeSpec() as resize]:
            transform = Transform(resize, FormatSpec(dtype="uint8"))
        case [FormatSpec() as spec]:
            transform = Transform(None, spec)
        case [ResizeSpec() as resize, FormatSpec() as spec]:
            transform = Transform(resize, spec)
        case _:
            raise ArgumentError(
                f"{owner}: transform must be Resize(...), Format(...) or "
                f"Resize(...) | Format(...), not {stages!r:.80}"
            )
    spec = transform.require_format()
    if spec.quant is not None and spec.quant.channels not in (None, spec.channels):
        raise ArgumentError(
            f"{owner}: quant has {spec.quant.channels} scales, for {spec.channels} channels"
        )
    if transform.resize is not None:
        check_size(owner, 1, spec.row_bytes(transform.resize.width, transform.resize.height))
    return transform


def _chained(stages: object) -> list[object]:
    """Return the stages of `a | b | ...` in order."""
    first, second = getattr(stages, "_first", None), getattr(stages, "_second", None)
    return [stages] if first is None or second is None else [*_chained(first), *_chained(second)]
