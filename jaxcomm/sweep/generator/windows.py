"""Steps that read a neighbourhood: windows, pooling and convolution."""

import math
from dataclasses import dataclass

from jaxcomm.sweep.generator.builder import WEIGHT_LIMIT, Builder
from jaxcomm.sweep.generator.program import ProgramStep


@dataclass(frozen=True)
class _Window:
    size: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    spacing: int = 1  # of the input
    dilation: int = 1  # of the window

    def result(self, length: int) -> int:
        padded = (length - 1) * self.spacing + 1 + sum(self.padding)
        return max((padded - (self.size - 1) * self.dilation - 1) // self.stride + 1, 0)


def _window(b: Builder, axis: int, selects: bool = False) -> _Window:
    """Draws a window. One that `selects` an element must never cover only padding."""
    c, name = b.choices, f"window {axis}"
    size = c.between(f"{name} size", 1, 4)
    most = size - 1 if selects else 3
    padding = (c.between(f"{name} before", 0, most), c.between(f"{name} after", 0, most))
    spacing = 1 if selects else c.pick(f"{name} spacing", (1, 1, 1, 2))
    dilation = 1 if selects else c.pick(f"{name} dilation", (1, 1, 1, 2))
    return _Window(size, c.pick(f"{name} stride", (1, 1, 2, 3)), padding, spacing, dilation)


def _reduce_window(b: Builder, operation: str, start: str, selects: bool) -> None:
    axes = {b.axis()} | ({len(b.shape) - 1} if b.choices.flag("two axes", 4) else set())
    windows = [_window(b, n, selects) if n in axes else _Window() for n in range(len(b.shape))]
    if selects and b.gradient:
        b.forbid_ties()
    sizes, strides, padding, spacing, dilation = zip(
        *(vars(w).values() for w in windows), strict=True
    )
    extra = f", {spacing}, {dilation}" if max(*spacing, *dilation) > 1 else ""
    code = f"lax.reduce_window(x, {start}, {sizes}, {strides}, {padding}{extra})"
    shape = tuple(window.result(n) for window, n in zip(windows, b.shape, strict=True))
    b.add(ProgramStep(operation, code), shape, 1 if selects else math.prod(sizes))


def window_sum(b: Builder) -> None:
    _reduce_window(b, "window-sum", "0.0, lax.add", selects=False)


def pool(b: Builder) -> None:
    start = b.choices.pick("kind", ("-np.inf, lax.max", "np.inf, lax.min"))
    _reduce_window(b, "pool", start, selects=True)


def convolution(b: Builder) -> None:
    b.require(len(b.shape) >= 3)
    batch, channels, *space = b.shape
    windows = [_window(b, n) for n in range(len(space))]
    groups = b.choices.pick("groups", [1, 1, 1, *(n for n in (2, channels) if channels % n == 0)])
    features = groups * b.choices.pick("features", (1, 2, 4))
    sizes, strides, padding, spacing, dilation = zip(
        *(vars(w).values() for w in windows), strict=True
    )
    kernel = b.numbers("kernel", (features, channels // groups, *sizes))
    extra = f", {spacing}, {dilation}" if max(*spacing, *dilation) > 1 else ""
    extra += f", feature_group_count={groups}" if groups > 1 else ""
    code = (
        f"lax.conv_general_dilated(x, {kernel}, {strides}, {padding}{extra}, precision='highest')"
    )
    shape = (batch, features, *(w.result(n) for w, n in zip(windows, space, strict=True)))
    b.add(
        ProgramStep("convolution", code),
        shape,
        WEIGHT_LIMIT * math.prod(sizes) * channels // groups,
    )
