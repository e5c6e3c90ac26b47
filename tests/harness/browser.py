"""A headless Chromium that stays off the network, for the tools' HTML pages."""

import os
import shutil

import pytest
from selenium import webdriver

FLAGS = """headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync
disable-component-update disable-dev-shm-usage window-size=1300,1000""".split()


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert chromium and driver, "these tests need `chromium` and `chromedriver` on PATH"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened
