"""Check the built site: `python -m docs.check_site site`, from the repository's root.

Every public name must have an entry in the reference, and no page may load from another host.
"""

import html.parser
import inspect
import pathlib
import re
import sys
from collections.abc import Iterator

from tests.public_names import public_objects

REMOTE = r"(?:https?:)?//"


class Page(html.parser.HTMLParser):
    """The anchors that a page defines, and the addresses that a browser loads to show it."""

    def __init__(self, path: pathlib.Path) -> None:
        super().__init__()
        self.anchors: set[str] = set()
        self.loads: list[str] = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = dict(attrs)
        if anchor := values.get("id"):
            self.anchors.add(anchor)
        if address := values.get("href" if tag == "link" else "src"):
            self.loads.append(address)


def missing_entries(site: pathlib.Path) -> list[str]:
    """The public names and methods for which the reference has no entry."""
    anchors = {anchor for path in site.glob("reference/*.html") for anchor in Page(path).anchors}
    missing = []
    for name, value in public_objects():
        name = re.sub(r"^jv\.", "jaxvars.", name)
        if (f"module-{name}" if inspect.ismodule(value) else name) not in anchors:
            missing.append(name)
    return sorted(missing)


def remote_loads(site: pathlib.Path) -> Iterator[str]:
    """The addresses on other hosts that the site's pages and style sheets load."""
    for path in site.rglob("*.html"):
        yield from (address for address in Page(path).loads if re.match(REMOTE, address))
    for path in site.rglob("*.css"):
        styles = path.read_text(encoding="utf-8")
        yield from re.findall(rf"""(?:url\(|@import)\s*["']?({REMOTE}[^"')]+)""", styles)


def problems(site: pathlib.Path) -> list[str]:
    return [
        *(f"{name} has no entry in the reference." for name in missing_entries(site)),
        *(f"The site loads {address}." for address in sorted(set(remote_loads(site)))),
    ]


if __name__ == "__main__":
    sys.exit("\n".join(problems(pathlib.Path(sys.argv[1]))) or 0)
