"""Decoding, finding and writing images, video and results."""
