"""The custom ops of the domain `ai.ap2`: their ONNX definitions, and the native kernels."""
