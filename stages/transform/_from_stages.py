"""Reads the `RenderSpec` out of stages that a user gives as an argument."""

from stages._limits import check_size
from stages.transform._specs import FlipSpec, FormatSpec, RenderSpec, ResizeSpec
from streamkit import ArgumentError

RGB = FormatSpec(dtype="uint8")
"""What frames become where no `Format` is given."""


def transform_of(owner: str, stages: object) -> RenderSpec:
    """Return what a resize, any flips and a `Format`, or some of those, do to each frame.

    With no `Format` the result is uint8 RGB in NHWC. Batch sizes and device settings are left out.

    Raises:
        ArgumentError: `stages` is anything else, or cannot work. The message names `owner`.
    """
    specs = [_spec_of(stage) for stage in _chained(stages)]
    flips = tuple(spec for spec in specs if isinstance(spec, FlipSpec))
    match [spec for spec in specs if not isinstance(spec, FlipSpec)]:
        case []:
            transform = RenderSpec(None, RGB, flips)
        case [ResizeSpec() as resize]:
            transform = RenderSpec(resize, RGB, flips)
        case [FormatSpec() as spec]:
            transform = RenderSpec(None, spec, flips)
        case [ResizeSpec() as resize, FormatSpec() as spec]:
            transform = RenderSpec(resize, spec, flips)
        case _:
            raise ArgumentError(
                f"{owner}: transform must be Resize(...), Format(...) or Resize(...) | Format(...)"
                f", not {stages!r:.80}. RandomResizedCrop may take the place of Resize, and "
                "RandomFlip may be added"
            )
    spec = transform.require_format()
    if spec.quant is not None and spec.quant.channels not in (None, spec.channels):
        raise ArgumentError(
            f"{owner}: quant has {spec.quant.channels} scales, for {spec.channels} channels"
        )
    if transform.resize is not None:
        check_size(owner, 1, spec.row_bytes(transform.resize.width, transform.resize.height))
    return transform


def _spec_of(stage: object) -> object:
    """The random stages keep theirs under another name, so that no pipeline fuses it."""
    return getattr(stage, "_spec", None) or getattr(stage, "_random_spec", None)


def _chained(stages: object) -> list[object]:
    """Return the stages of `a | b | ...` in order."""
    first, second = getattr(stages, "_first", None), getattr(stages, "_second", None)
    return [stages] if first is None or second is None else [*_chained(first), *_chained(second)]
