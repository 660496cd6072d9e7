import pytest

from tests.support.browser import chromium, errors, overflow, show
from vtgfast.reports.page import tag, write_page

AWKWARD = '</title></p><b>Tom & "Jerry\'s"</b> &amp; <!-- 猫 {x} ' + "long" * 60


def test_elements():
    row = tag("p", "a", None, (tag("br"), [2, 0.50]), class_="x", data_start=3600.12345, hidden=True, id=None)
    assert row.markup == '<p class="x" data-start="3600.1235" hidden>a<br>20.5</p>'
    assert (
        tag("rect", x=0, y=100.0, viewBox="0 0 1 1").markup == '<rect x="0" y="100" viewBox="0 0 1 1"></rect>'
    )


@pytest.mark.parametrize(
    ("name", "attribute"), [("script", "id"), ("a b", "id"), ("p", "onclick"), ("p", "a b")]
)
def test_code_is_refused(name, attribute):
    with pytest.raises(ValueError, match="holds text"):
        tag(name, **{attribute: "x"})


def test_a_browser_shows_text_as_text_and_runs_the_page_s_script(tmp_path):
    body = tag("p", AWKWARD, title=AWKWARD), tag("i", "caf\udce9\x00")
    write_page(tmp_path / "page.html", AWKWARD, body, script="document.body.dataset.ran = 1 < 2;")
    with chromium() as browser:
        show(browser, tmp_path / "page.html", width=360)
        paragraph = browser.find_element("tag name", "p")
        assert browser.title == paragraph.text == paragraph.get_attribute("title") == AWKWARD
        assert browser.find_element("tag name", "i").text == "caf\ufffd\ufffd"
        assert browser.find_element("tag name", "body").get_attribute("data-ran") == "true"
        assert (errors(browser), overflow(browser)) == ([], 0)
