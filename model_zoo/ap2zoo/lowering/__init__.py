"""From a `Network` to ONNX graphs."""
