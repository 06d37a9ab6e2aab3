"""From an ONNX file to an engine: precision, calibration and the TensorRT builder. `workflow` is the way in."""
