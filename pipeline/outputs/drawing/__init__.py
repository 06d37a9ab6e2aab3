"""Detections drawn on pictures and video."""
