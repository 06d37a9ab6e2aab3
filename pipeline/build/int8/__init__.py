"""INT8 by explicit quantisation: Q/DQ nodes placed for TensorRT's fusions, calibrated and checked on the CPU.

`quantizer.quantize` is the way in.
"""
