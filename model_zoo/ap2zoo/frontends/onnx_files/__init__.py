"""`FILE.onnx`: its last linear layer becomes a node, and all before it an opaque stem."""
