"""The system's Chromium, headless, for pages that a test wrote. No driver is ever downloaded."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--mute-audio",
    "--hide-scrollbars",
)


@contextlib.contextmanager
def chromium():
    """A selenium driver, or a skip. VTGFAST_CHROMIUM and VTGFAST_CHROMEDRIVER name programs off the PATH."""
    webdriver = pytest.importorskip("selenium.webdriver", reason="needs selenium")
    program = _find("VTGFAST_CHROMIUM", "chromium", "chromium-browser", "google-chrome")
    driver = _find("VTGFAST_CHROMEDRIVER", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses to start as root
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        for flag in (*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * as_root):
            options.add_argument(flag)
        # Given a driver's path, selenium does not start its manager, which would go online.
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
            yield browser


def show(browser, page, width=1200, dark=False):
    """Open the file `page` on a screen of that width."""
    screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
    browser.get(Path(page).resolve().as_uri())


def errors(browser):
    """What the console has reported since the last call: script errors, and whatever failed to load."""
    return [entry["message"] for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]


def overflow(browser):
    """By how many pixels the page is wider than the screen."""
    return browser.execute_script(
        "const root = document.documentElement; return root.scrollWidth - root.clientWidth"
    )


def _find(variable, *names):
    if given := os.environ.get(variable):
        return shutil.which(given) or pytest.fail(f"{variable} is {given}, which is not a program")
    found = next(filter(None, map(shutil.which, names)), None)
    return found or pytest.skip(f"needs {names[0]}: put it on the PATH, or set {variable}")
