"""Head adapters: each turns one family's raw outputs into boxes and scores, as ONNX nodes."""
