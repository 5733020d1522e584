"""What is declared about each custom op: its ONNX function, and what the rewrites at load may do with it."""

from dataclasses import dataclass
from enum import Enum, auto


class Layout(Enum):
    """How an op's kernel takes to tensors whose channels are stored in blocks (ap2serve/backend/blocked.py)."""

    ELEMENTWISE = auto()  # the order of the elements is nothing to it
    GIVEN_BLOCK = auto()  # it works on them if the attribute `block` tells it their size
    PLAIN = auto()  # it needs the plain layout


@dataclass(frozen=True)
class CustomOp:
    text: str  # the function in ONNX's syntax, without a header
    layout: Layout
    images: int | None = None  # how many of the first inputs have that layout, if not all do
    # Its last output is a variance, and it has kernels that also apply the depthwise convolution which follows:
    # Filtered<name> for the CPU (ap2serve/backend/fusing.py) and Plane<name> for CUDA (cuda_fusing.py).
    filters: bool = False

    @property
    def name(self) -> str:
        return self.text.split()[0]
