"""What a browser would post from a page of the Django admin."""

from html.parser import HTMLParser


class _Controls(HTMLParser):
    def __init__(self):
        super().__init__()
        self.values, self.open = {}, None

    def handle_starttag(self, tag, pairs):
        attrs = dict(pairs)
        if tag == "input" and attrs.get("name") and attrs.get("type") != "submit":
            if attrs.get("type") not in ("checkbox", "radio"):
                self.values[attrs["name"]] = attrs.get("value", "")
            elif "checked" in attrs:
                self.values[attrs["name"]] = attrs.get("value", "on")
        elif tag in ("select", "textarea"):
            self.open = tag, attrs.get("name")
        elif tag == "option" and "selected" in attrs:
            self.values[self.open[1]] = attrs["value"]

    def handle_data(self, data):
        if self.open and self.open[0] == "textarea":
            self.values[self.open[1]] = data.removeprefix("\n")

    def handle_endtag(self, tag):
        if tag in ("select", "textarea"):
            self.open = None


def shown_in(html, **edits):
    """The values of the page's controls, after the edits. False unticks a box."""
    controls = _Controls()
    controls.feed(html)
    return {name: value for name, value in (controls.values | edits).items() if value is not False}
