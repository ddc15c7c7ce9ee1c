from html.parser import HTMLParser

import pytest


class Page(HTMLParser):
    """A report as a parser sees it. Reading one checks that it is whole and self-contained."""

    TAGS = "html head meta title link style body header nav main section footer article details "
    TAGS += "summary h1 h2 h3 p a div span i code pre ul li dl dt dd table thead tbody tr th td "
    TAGS += "figure figcaption svg g path line rect circle text"

    def __init__(self, path):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(source := path.read_text("utf-8"))
        assert not self._open
        assert "default-src &#x27;none&#x27;" in source
        assert not any(word in self.texts("style")[0] for word in ("url(", "@import"))
        ids = {f"#{e['id']}" for e in self.elements if "id" in e}
        assert {e["href"] for e in self.elements if "href" in e} <= {*ids, "data:,"}
        (self.text,) = self.texts("body")
        self.notes = self.texts("p", "note")

    def handle_starttag(self, tag, attrs):
        assert tag in self.TAGS.split()
        for key, value in attrs:
            assert not key.startswith(("on", "src", "style"))
            assert key not in ("d", "x", "y", "cx", "cy", "width") or "n" not in value  # nan, inf
        self.elements.append({"tag": tag, "text": "", "class": "", **dict(attrs)})
        if tag not in ("meta", "link"):
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self._open:
            element["text"] += data

    def find(self, tag, *classes):
        return [e for e in self.elements if e["tag"] == tag and {*classes} <= {*e["class"].split()}]

    def texts(self, tag, *classes):
        return [element["text"] for element in self.find(tag, *classes)]


@pytest.fixture(scope="session")
def page_of():
    return lambda path: Page(path / "report.html" if path.is_dir() else path)
