"""The report in a real browser: whole, self-contained, and with users' text as text."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from torch import nn

import leaveout
from samples import loan_pipeline, loans
from texts import classifier, moods, sentences, tokenizer

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = '</td><script>document.title="run"</script><img src=x onerror="document.title=1"> &amp; $x$'
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    with sync_playwright() as playwright:
        page, fetched = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page(), []
        page.on("request", lambda request: fetched.append(request.url))

        def show(html):
            (path := tmp_path_factory.mktemp("page") / "page.html").write_text(html, encoding="utf-8")
            fetched.clear()
            page.goto(path.as_uri())
            assert [url for url in fetched if not url.startswith("data:")] == [path.as_uri()]
            assert page.locator("script").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page

        yield show


def test_texts_stay_text(client, shown):
    texts = [f"{MARKUP} good", *sentences(59)]
    options = {"loss": "cross_entropy", "tokenizer": tokenizer(), "ids": [MARKUP] * 60, "classes": [MARKUP, "glad"]}
    model = client.register(
        "page", classifier(), (texts, [mood.replace("sad", MARKUP) for mood in moods(texts)]), **options
    )
    queries = texts[:1], ["glad"]
    page = shown(model.report(queries, suspects=60, validate=False).html)
    assert (page.title(), page.locator("img").count()) == ("leaveout: page", 0)
    assert page.locator("td").all_text_contents().count(texts[0]) >= 2
    # A notebook's output has no policy of its own to fall back on.
    page = shown(next(model.influence(queries, top_k=60, with_rows=True))._repr_html_())
    assert (page.title(), page.locator("img").count()) == ("", 0)
    assert {texts[0], MARKUP} <= set(page.locator("td").all_text_contents())


def test_a_table_shows_its_rows_on_the_right_sides_and_its_validation(client, shown):
    frame, labels = loans()
    model, queries = client.register("page", loan_pipeline().fit(frame, labels), (frame, labels)), loans(1, seed=1)
    page, scores = shown(model.report(queries, top_k=3).html), model.scores(queries)[0]
    for heading, rows in (("Rows that hurt", np.argsort(scores)[:3]), ("Rows that help", np.argsort(-scores)[:3])):
        assert page.locator(f"h3:text('{heading}') + div td:nth-child(2)").all_text_contents() == list(
            frame.index[rows]
        )
    assert page.locator("svg circle").count() == model.validate().actual.size
    assert page.locator("p.good").is_visible()


@pytest.mark.parametrize("images", [leaveout.Images(12, channels=1), None], ids=["pixels", "floats"])
def test_images_are_drawn(client, shown, images):
    pixels = np.random.default_rng(0).integers(256, size=(40, 12, 12), dtype=np.uint8)
    x, y = pixels if images else pixels[:, None] / np.float32(255), np.arange(40) % 2
    model = client.register(
        "page", nn.Sequential(nn.Flatten(), nn.Linear(144, 2)), (x, y), loss="cross_entropy", images=images
    )
    page = shown(model.report((x[:1], y[:1]), top_k=2, suspects=3, validate=False).html)
    assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)") == [12] * 8
