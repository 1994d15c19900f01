"""The page that a halt left, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.report.support import HOSTILE, only_run

pytestmark = pytest.mark.slow

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")


@pytest.mark.skipif(not CHROMIUM, reason="needs `chromium` on PATH, or its path in $CHROMIUM")
def test_the_page_is_drawn_keeps_names_as_text_and_loads_nothing(diverged):
    url = (only_run(diverged[0]) / "report.html").as_uri()
    requests, complaints = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        # Without the page's own policy, which would hide a name that had become markup.
        page = browser.new_page(bypass_csp=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(url)

        assert page.locator("h1").inner_text().startswith("Halted at step 205")
        curves = [path.bounding_box() for path in page.locator(".curve path").all()]
        assert [box["width"] > 700 and box["height"] > 80 for box in curves] == [True, True]
        assert (
            curves[0]["x"] + curves[0]["width"] < page.locator("g.halt").first.bounding_box()["x"]
        )
        assert [page.locator(f"svg g.{kind}").count() for kind in ("skip", "norm")] == [2, 2]

        assert page.locator("tr:has(.swatch) code").all_inner_texts() == [HOSTILE, "late"]
        source = page.locator("article mark")
        assert source.is_visible()
        assert source.inner_text().endswith("x.log().sum()  # </pre><script>alert(3)</script>")
        assert "optimizer.zero_grad()" in page.locator("article pre").inner_text()
        assert page.locator("dd.hint").inner_text() == diverged[1].incident.origin.hint
        assert "<b>a&b" in page.title()
        assert page.locator("script, img, header b").count() == 0

        page.set_viewport_size({"width": 800, "height": 600})
        assert page.evaluate("document.documentElement.scrollWidth") <= 800
        browser.close()
    assert (len(requests), complaints) == (1, [])
