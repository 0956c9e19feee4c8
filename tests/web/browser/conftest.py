"""One Chromium for all tests, against servers in this process."""

import shutil
import socket
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from waitress import wasyncore

from kshot_jax.web.server import create_server

BROWSER_PATH = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
TIMEOUT_MS = 240_000
VIEWPORT = {"width": 1280, "height": 800}
expect.set_options(timeout=TIMEOUT_MS)


class Tab:
    """A browser tab on the labelling page. Its methods wait for conditions, never for a fixed time."""

    def __init__(self, page):
        self.page = page
        self.cards = page.locator(".card")
        self.current_card = page.locator(".card.current")
        self.status = page.locator("#save-status")

    def wait_until_idle(self):
        expect(self.page.locator("body")).to_have_attribute("aria-busy", "false")

    def wait_until_ready(self):
        """Wait until the card at the cursor can be labelled."""
        self.wait_until_idle()
        self.page.locator(".card.current.seen").wait_for()

    def wait_until_seen(self, card_count):
        """Wait until the first cards can be labelled. Later cards may already have been seen in another view."""
        for index in range(card_count):
            self.cards.nth(index).and_(self.page.locator(".seen")).wait_for()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.wait_until_idle()

    def type_at_once(self, keys):
        """Send keys with no time between them, however slow the machine is. Stop once the picker has opened."""
        script = """(keys) => {
            for (const key of keys) {
                document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
            }
        }"""
        self.page.evaluate(script, list(keys))

    def type_label(self, text):
        self.page.keyboard.type(text)
        self.press("Enter")

    def click_button(self, name):
        self.page.get_by_role("button", name=name).first.click()
        self.wait_until_idle()

    def list_ids(self):
        return self.cards.evaluate_all("(cards) => cards.map((card) => card.dataset.id)")

    def get_current_id(self):
        return self.current_card.get_attribute("data-id")

    def get_current_true_class(self):
        return Path(self.current_card.locator(".photo").get_attribute("title")).parent.name


class Site:
    """Serves a workspace's session on loopback, and opens tabs on it."""

    def __init__(self, workspace, first_page):
        self.workspace = workspace
        self._first_page = first_page
        self.url = None
        self._port = 0

    def start_server(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        self._server, self.url = create_server(self.workspace.session, listener)
        self._thread = threading.Thread(target=self._server.run)
        self._thread.start()

    def stop_server(self):
        if self.url:
            self.url = None
            self._server.task_dispatcher.shutdown()
            self._server.trigger.pull_trigger(lambda: wasyncore.close_all(self._server._map))
            self._thread.join()

    def open_tab(self, view="", url=None, routes=None):
        """Open a tab. `routes` are installed before it loads, since a later one can miss a request."""
        if not (url or self.url):
            self.start_server()
        page = self._first_page
        tab = Tab(page if page.url == "about:blank" else page.context.new_page())
        for pattern, handler in (routes or {}).items():
            tab.page.route(pattern, handler)
        tab.page.goto(f"{url or self.url}{view}")
        tab.wait_until_idle()
        return tab


@pytest.fixture(scope="module")
def violations():
    """Script errors, alerts, and requests that leave loopback."""
    return []


@pytest.fixture(scope="module")
def first_page(violations):
    """The page of each test's first tab. A new context and page would take longer than most tests do."""
    if not BROWSER_PATH:
        pytest.skip("Chromium or Chrome is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER_PATH, args=["--disable-gpu"])
        context = browser.new_context(viewport=VIEWPORT, reduced_motion="reduce")
        context.set_default_timeout(TIMEOUT_MS)
        context.on("weberror", lambda event: violations.append(event.error))
        context.on("dialog", lambda dialog: (violations.append(dialog.message), dialog.accept()))
        context.on("request", lambda request: "://127.0.0.1:" in request.url or violations.append(request.url))
        yield context.new_page()


@pytest.fixture
def site(workspace, first_page, violations):
    """Fails the test on any violation. Each test has its own port, and so its own storage in the browser."""
    violations.clear()
    site = Site(workspace, first_page)
    yield site
    for page in set(first_page.context.pages) - {first_page}:
        page.close()
    first_page.goto("about:blank")
    first_page.unroute_all()
    first_page.set_viewport_size(VIEWPORT)
    site.stop_server()
    assert violations == []


@pytest.fixture
def tab(app, site):
    """A tab on the suggestions of a session with three labels per class."""
    app.label_first(red=3, green=3, blue=3)
    tab = site.open_tab()
    tab.wait_until_ready()
    return tab
