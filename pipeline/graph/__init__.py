"""ONNX graphs: building and matching nodes, the tails, and the files."""
