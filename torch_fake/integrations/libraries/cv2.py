"""OpenCV: its files under the Python overlay."""

from __future__ import annotations

from torch_fake.patching.versions import Support
from torch_fake.sandbox.overlay.native import reads, redirect_path, writes

SUPPORT = Support(
    "opencv-python opencv-python-headless opencv-contrib-python opencv-contrib-python-headless",
    oldest="4.12",
    tested="5.1",
)

redirect_path("cv2", "imwrite", 0, "filename", writes)
redirect_path("cv2", "imread", 0, "filename", reads)
redirect_path("cv2", "VideoWriter", 0, "filename", writes)
