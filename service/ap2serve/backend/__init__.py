"""Running one ONNX graph on one device, in the fastest way that gives the right numbers."""
