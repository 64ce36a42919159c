"""Headless Chromium."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from support.commands import PATIENCE_S
from support.tools import need

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def chromium():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    path = need(next(found, None), "Chromium is not installed")
    # The validation layer is there for Lahar, and finds fault with Chromium's own use of Vulkan.
    env = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(
            executable_path=path, env=env, args=["--disable-gpu", "--disable-quic", *_QUIET]
        ) as browser,
    ):
        yield browser


@contextmanager
def opened(browser, url):
    """The page must not fail, break its own policy, or ask for anything elsewhere."""
    troubles = []
    with browser.new_page(viewport={"width": 1200, "height": 900}) as page:
        page.set_default_timeout(1000 * PATIENCE_S)
        page.on("pageerror", troubles.append)
        page.on("dialog", troubles.append)
        page.on("request", lambda x: x.url.startswith((url, "data:")) or troubles.append(x.url))
        page.on("console", lambda x: "status of 401" in x.text or troubles.append(x.text))
        page.goto(url)
        yield page
    assert not troubles
