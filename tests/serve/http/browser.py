"""A browser's tab on the web page, whose replies can be held back."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.serve.helpers import eventually

PHONE, DESKTOP = {"width": 375, "height": 553}, {"width": 1100, "height": 800}
_SERVER_ROUTES = re.compile(r"/(models|page/\w+)\?")
_IS_SETTLED = "waiting.hidden && (comparison.hidden || !methods.textContent.includes('waiting'))"

expect.set_options(timeout=20_000)


class Tab:
    """On a slow one, no reply comes until the test waits for it, and then the newest request's comes first."""

    def __init__(self, page, slow):
        self.page, self.slow, self._held = page, slow, []
        page.route(_SERVER_ROUTES, lambda route: self._held.append(route) if self.slow else route.fallback())

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def settle(self):
        """Lets replies through until the page no longer says that it is waiting."""

        def is_settled():
            if self._held:
                self._held.pop().fallback()
                return False
            return self.page.evaluate(f"() => {_IS_SETTLED}")

        eventually(is_settled)
        return self

    def release(self, part):
        """Lets through the newest request whose address holds `part`."""
        route = self.awaited(part)
        self._held.remove(route)
        route.fallback()

    def awaited(self, part):
        def matching():
            self.page.title()  # Playwright hands over requests only during a call
            return [route for route in self._held if part in route.request.url and not route.request.failure]

        return eventually(matching)[-1]

    @contextmanager
    def replying(self, pattern, handler):
        self.page.route(pattern, handler)
        yield
        self.page.unroute(pattern, handler)

    def upload(self, name, content, selector="#file"):
        self[selector].set_input_files(
            {"name": name, "mimeType": "application/octet-stream", "buffer": content}
        )
        return self

    def pick(self, sample):
        self["#samples button"].nth(sample).click()
        return self

    def switch(self, model):
        self["#model"].select_option(model)
        return self

    def give_key(self, key):
        self["#key"].fill(key)
        self.page.keyboard.press("Enter")
        return self

    def expect_answer(self, prediction):
        self.settle()
        expect(self["#label"]).to_be_visible()
        expect(self["#label"]).to_have_text(prediction["label"])
        expect(self["#confidence"]).to_contain_text(percent(prediction["confidence"]))
        expect(self["#entropy .value"]).to_have_text(f"{prediction['entropy']:.2f} nats")

    def expect_on_screen(self, *selectors):
        for selector in selectors:
            expect(self[selector]).to_be_in_viewport(ratio=0.99)
        assert self.page.evaluate("document.documentElement.scrollWidth") <= self.page.viewport_size["width"]


def percent(share):
    return ">99.9%" if share > 0.999 else "<0.1%" if share < 0.001 else f"{share:.1%}"
