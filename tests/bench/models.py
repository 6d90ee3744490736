"""Lists of variables, with and without the time that each takes to compute."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Self

from harness import SHAPES, read_shapes


@dataclasses.dataclass(frozen=True)
class Model:
    shapes: dict[str, tuple[int, ...]]
    times_ns: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)

    @classmethod
    def named(cls, name: str) -> Self:
        return cls(read_shapes(SHAPES / f"{name}.txt"))

    @classmethod
    def uniform(cls, variables: int, elements: int) -> Self:
        return cls({f"v{i}": (elements,) for i in range(variables)})

    @property
    def size_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes.values()))

    def repeated(self, times: int) -> Self:
        pairs = self.shapes.items()
        return type(self)({f"{i}.{name}": shape for i in range(times) for name, shape in pairs})

    def pausing(self, pause_ms: float) -> Self:
        """Emulated compute that overlaps nothing: one pause before the first push."""
        last = list(self.shapes)[-1]
        return dataclasses.replace(self, times_ns={last: (0, round(pause_ms * 1e6))})

    def write(self, path: Path) -> Path:
        with path.open("w") as file:
            for name, shape in self.shapes.items():
                print(name, "x".join(map(str, shape)), *self.times_ns.get(name, ()), file=file)
        return path


def emulated_resnet50(step_ms: float) -> Model:
    """Shares a step among the layers by their multiplications. Backward takes twice as long."""
    shapes = Model.named("resnet50").shapes
    costs = {
        name: math.prod(shape) * _output_side(name) ** 2
        for name, shape in shapes.items()
        if len(shape) > 1
    }
    unit_ns = step_ms * 1e6 / 3 / sum(costs.values())
    times = {name: (round(c * unit_ns), round(2 * c * unit_ns)) for name, c in costs.items()}
    return Model(shapes, times)


def _output_side(name: str) -> int:
    """Of a weight of torchvision's ResNet-50, whose stages stride in their first 3x3 layer."""
    if not (match := re.match(r"layer(\d)\.(\d+)\.(\w+)", name)):
        return 112 if name == "conv1.weight" else 1
    stage = int(match[1])
    before_stride = stage > 1 and match[2] == "0" and match[3] == "conv1"
    return 112 >> (stage - before_stride)
