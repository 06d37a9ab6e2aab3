"""Published checkpoints, fetched by name."""

import http.client
import logging
import re
import shutil
import urllib.request
import zipfile
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.files import atomic

log = logging.getLogger("pipeline")

HOST = "https://github.com"
_TIMEOUT = 20  # seconds of silence
_RELEASES = {
    r"yolo(v8|11|26)[nsmlx](-seg|-pose|-obb)?|yolov8[nsmlx]-oiv7|yolo12[nsmlx]|yolov10[nsmblx]|yolov9[tsmce]"
    r"|yolov9[ce]-seg|yolov5[nsmlx]6?u|yolov3(-spp|-tiny)?u"
    r"|rtdetr-[lx]": "ultralytics/assets/releases/download/v8.4.0",
    r"yolov5[nsmlx](6|-seg)?": "ultralytics/yolov5/releases/download/v7.0",
    r"yolov7(x|-tiny|-w6|-e6|-d6|-e6e)?": "WongKinYiu/yolov7/releases/download/v0.1",
}


def locate(given: Path, folder: Path) -> Path:
    """Find `given`: itself, one of that name in `folder`, or a published one, which is put there."""
    if given.is_file():
        return given
    if given.is_dir():
        raise PipelineError(f"{given} is a folder. Name the checkpoint in it.")
    target = folder / (given.name if given.suffix else f"{given.name}.pt")
    if given.parent in (Path(), folder):  # a wrong path to one's own model must not bring the publisher's
        if target.is_file():
            log.info("Using %s", target)
            return target
        for names, release in _RELEASES.items():
            if re.fullmatch(rf"({names})\.pt", target.name):
                _download(f"{HOST}/{release}/{target.name}", target)
                return target
    raise PipelineError(f"{given} does not exist. Give a file's path, or a published name such as yolo11n.pt.")


def _download(url: str, target: Path) -> None:
    log.info("Downloading %s, under its publisher's licence", url)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response, atomic(target) as draft:
            with draft.open("wb") as file:
                shutil.copyfileobj(response, file)
            zipfile.ZipFile(draft).close()  # a cut transfer or a proxy's login page must not stay under this name
    except (OSError, http.client.HTTPException, zipfile.BadZipFile) as error:
        raise PipelineError(
            f"cannot download {target.name} ({error}). Get {url} some other way and save it as {target.absolute()}"
        ) from error
