"""From a checkpoint or a foreign ONNX file to network, candidates and tail."""
