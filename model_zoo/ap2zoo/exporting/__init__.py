"""From a network and its calibration to ONNX graphs, and from those to a bundle."""
