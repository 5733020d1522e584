"""Lets PyPI's torchvision start beside a CPU build of torch, which spares the 5 GB of a CUDA build.

torchvision's library of detection ops then fails to load, and its import stops at two ops that are missing.
timm's models and transforms use none of them, so they are declared here, with no kernel.
`make test-timm` puts this file where Python runs it at start. `make test-oldest` tests timm without it.
"""

import torch

try:
    import torchvision
except RuntimeError:
    for name in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        )
    import torchvision  # noqa: F401
