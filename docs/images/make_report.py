"""Takes the tutorial's picture of the HTML report. It needs Chromium and Pillow.

python docs/images/make_report.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

HERE = Path(__file__).resolve().parent
DOES_NOT_FIT = 3

with tempfile.TemporaryDirectory() as folder:
    page, screenshot = Path(folder, "report.html"), Path(folder, "report.png")
    command = ["run", "--gpu", "rtx4090", "--steps", "2", "--html", page, "examples/tutorial.py"]
    assert (
        subprocess.run([sys.executable, "-m", "torch_fake", *command], cwd=HERE.parents[1]).returncode == DOES_NOT_FIT
    )
    options = ["--headless", "--hide-scrollbars", "--window-size=1100,990", f"--user-data-dir={folder}/profile"]
    options += ["--disable-background-networking", *(["--no-sandbox"] if os.geteuid() == 0 else [])]  # as in Docker
    subprocess.run(["chromium", *options, f"--screenshot={screenshot}", page.as_uri()], check=True, capture_output=True)
    Image.open(screenshot).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(
        HERE / "report.png", optimize=True
    )
