"""Checks tensors against a model's input, and says which stages would fit it."""

from dataclasses import dataclass

from stages._errors import ModelError
from stages.items._tensor_batch import TensorBatch


@dataclass(frozen=True)
class Input:
    """None stands for an axis of any length, or for what is not known."""

    shape: tuple[int | None, ...] = (None,) * 4
    dtype: str | None = None

    def check(self, batch: TensorBatch) -> None:
        array, layout = batch.array, self._layout() or batch.layout
        sizes = zip(self.shape[1:], array.shape[1:], strict=True)
        if (
            layout == batch.layout
            and self.dtype in (None, array.dtype.name)
            and all(wanted in (None, size) for wanted, size in sizes)
        ):
            return
        wanted = dict(zip(layout, self.shape, strict=True))
        arguments = [f'layout="{layout}"']
        if wanted["c"] == 1:
            arguments.insert(0, 'color="gray"')
        elif wanted["c"] is not None and wanted["c"] > 3:
            arguments.append(f"align={wanted['c']}")
        if (dtype := self.dtype or array.dtype.name) in ("float32", "float16", "uint8"):
            arguments.append(f'dtype="{dtype}"')
        elif dtype in ("int8", "int16", "uint16"):
            arguments.append(f'quant=Quant.symmetric("{dtype}", scale)')
        advice = f"Format({', '.join(arguments)})"
        size = wanted["w"] or batch.width, wanted["h"] or batch.height
        if size != (batch.width, batch.height):
            advice = f"Resize{size} | {advice}"
        advice = f"{advice} would fit"
        if wanted["c"] == 2 or len(arguments) == 1 + (wanted["c"] not in (None, 3)):
            advice = "no Format gives that"
        shape = ", ".join("any" if size is None else str(size) for size in self.shape)
        raise ModelError(
            f"the model takes {self.dtype or 'tensors'} of shape ({shape}), but it was given "
            f"{array.dtype} {batch.layout} of shape {array.shape}; {advice}"
        )

    def _layout(self) -> str | None:
        """Channels are the shorter end, or else the only one of a fixed, small length."""
        first, last = self.shape[1], self.shape[3]
        if first is not None and last is not None:
            return None if first == last else "nchw" if first < last else "nhwc"
        return "nchw" if (first or 99) <= 16 else "nhwc" if (last or 99) <= 16 else None
