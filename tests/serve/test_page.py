"""The page, in a real browser."""

import base64
import json
import os
import shutil
import subprocess
from dataclasses import replace

import pytest
from starlette.applications import Starlette

from pipeline.serve import create_app
from pipeline.serve.options import KEY_VARIABLE
from tests.serve.servers import running, wait_for
from tests.support import SCENES

webdriver = pytest.importorskip("selenium.webdriver")
pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("chromedriver")), reason="chromium or chromedriver is not on PATH"
)

DROP = """
const [name, base64] = arguments;
const dataTransfer = new DataTransfer();
dataTransfer.items.add(new File([Uint8Array.from(atob(base64), letter => letter.charCodeAt(0))], name));
document.getElementById("drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
"""
PIXEL = """
const [x, y, width] = arguments;
const canvas = document.getElementById("picture");
const scale = canvas.width / width;
return [...canvas.getContext("2d").getImageData(x * scale, y * scale, 1, 1).data];
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += ["disable-component-update", "window-size=1000,1000", f"user-data-dir={tmp_path_factory.mktemp('user')}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")  # Chromium does not start as root without it
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


def text(browser, name):
    return browser.find_element("id", name).text


def drop(browser, name, content):
    browser.execute_script(DROP, name, base64.b64encode(content).decode())


def test_drop_a_photo_move_the_threshold_and_copy_the_line(browser, client, detector, tmp_path):
    found = detector(SCENES[0])
    browser.get(str(client.base_url))
    wait_for(lambda: f"{len(detector.names)} classes" in text(browser, "model"))
    name = "it's $(echo a) photo.jpg"
    drop(browser, name, SCENES[0].read_bytes())
    wait_for(lambda: text(browser, "status").startswith(f"{len(found)} object"))
    browser.save_screenshot(tmp_path / "page.png")

    left, _, _, bottom = found.xyxy[0].tolist()
    with_box = browser.execute_script(PIXEL, left, bottom, found.width)
    slider = browser.find_element("id", "conf")
    slider.send_keys(webdriver.Keys.END)
    assert text(browser, "status") == "0 objects"
    assert browser.execute_script(PIXEL, left, bottom, found.width) != with_box
    slider.send_keys(webdriver.Keys.HOME, *[webdriver.Keys.RIGHT] * 35)
    assert text(browser, "conf-value") == "0.40"

    browser.find_element("id", "copy").click()
    browser.execute_cdp_cmd("Browser.grantPermissions", {"permissions": ["clipboardReadWrite"]})
    line = browser.execute_script("return navigator.clipboard.readText()")
    assert line == text(browser, "curl")
    assert "conf=0.4'" in line
    if shutil.which("curl"):
        shutil.copy(SCENES[0], tmp_path / name)
        answer = subprocess.check_output(line, shell=True, cwd=tmp_path, env={**os.environ, "no_proxy": "*"})
        assert len(json.loads(answer)["detections"]) == len(detector(SCENES[0], conf=0.4))

    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert {url.partition("?")[0] for url in loaded} == {f"{client.base_url}/model", f"{client.base_url}/detect"}
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []

    drop(browser, "notes.txt", b"no image")
    wait_for(lambda: "not a JPEG" in text(browser, "status"))
    assert not browser.find_element("id", "picture").is_displayed()


def test_mounted_with_a_key_and_a_baked_threshold(browser, detector, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "a-key-for-tests")
    monkeypatch.setattr(detector, "spec", replace(detector.spec, tail="efficient", family="<b>YOLO</b>"))
    outer = Starlette()
    outer.mount("/vision", create_app(detector))
    with running(outer, ready_at="/vision/health") as client:
        browser.get(f"{client.base_url}/vision")
        wait_for(lambda: "API key" in text(browser, "status"))
        browser.find_element("id", "file").send_keys(str(SCENES[0]))
        browser.find_element("id", "key").send_keys("a-key-for-tests", webdriver.Keys.ENTER)
        wait_for(lambda: text(browser, "status").startswith(f"{len(detector(SCENES[0]))} object"))
    assert text(browser, "model").startswith("<b>YOLO</b>")
    assert browser.find_element("id", "conf").get_attribute("min") == "0.25"
    assert "/vision/detect" in text(browser, "curl")
    assert "Bearer $PIPELINE_API_KEY" in text(browser, "curl")
