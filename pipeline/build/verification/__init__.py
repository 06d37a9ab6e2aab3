"""Checking an engine against its ONNX graph before it is written. `check` is the way in."""
