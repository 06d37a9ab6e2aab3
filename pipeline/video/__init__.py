"""Video files, animations, network streams and webcams. This module stays light: it is asked about every image path."""

from pipeline.video.kinds import SUFFIXES, is_video, needs_pyav
from pipeline.video.outages import CameraLost
from pipeline.video.urls import holds_url, is_live, is_webcam, public_name

__all__ = ["SUFFIXES", "CameraLost", "holds_url", "is_live", "is_video", "is_webcam", "needs_pyav", "public_name"]
