"""INT8 by explicit quantisation."""
