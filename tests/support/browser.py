"""Headless Chromium, for the page that `export html` writes."""

import os

from selenium import webdriver

from support.tools import brstack, tool

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1400,950"
)


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = tool("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in _FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(tool("chromedriver")))


def export(folder, *arguments, **options):
    """Writes a page, and returns its path and the warnings."""
    done = brstack("export", "html", "-o", "page.html", *arguments, cwd=folder, **options)
    return folder / "page.html", done.stderr


class Page:
    """What a user does to a page, and sees of it."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, path, view=""):
        self.driver.get("about:blank")
        self.driver.get(f"{path.as_uri()}#{view}")

    @property
    def view(self):
        return self.driver.current_url.partition("#")[2]

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def each(self, selector, expression):
        """A JavaScript expression's value for each element `e`."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.driver.execute_script(script, selector)

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def visible(self, selector):
        return list(filter(None, self.each(selector, "e.checkVisibility() && e.textContent")))

    def in_view(self, selector):
        """Whether each element is what lies at its own centre, and so is not scrolled away."""
        centre = "((r) => [r.x + r.width / 2, r.y + r.height / 2])(e.getBoundingClientRect())"
        return self.each(selector, f"e.contains(document.elementFromPoint(...{centre}))")

    def rows(self, table):
        headings = self.texts(f"{table} th")
        cells = self.each(f"{table} tbody tr", "[...e.cells].map(c => c.textContent)")
        return [dict(zip(headings, row, strict=False)) for row in cells]

    def click(self, selector, text):
        self.all(selector)[self.texts(selector).index(text)].click()
        self._settle()

    def press(self, *keys):
        webdriver.ActionChains(self.driver, duration=0).send_keys(*keys).perform()
        self._settle()

    def tab_to(self, selector):
        for _ in range(20):
            self.press(webdriver.Keys.TAB)
            if self.all(f"{selector}:focus"):
                return
        raise AssertionError(f"the Tab key does not reach {selector}")

    def back(self):
        self.driver.back()
        self._settle()

    def _settle(self):
        self.driver.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
