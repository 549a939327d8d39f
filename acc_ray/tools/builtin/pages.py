"""The words of a web page, without the markup that would fill a model's window."""

import re

from selectolax.lexbor import LexborHTMLParser

_UNREAD = ["script", "style", "template", "svg", "noscript"]
_BLOCKS = "title, p, div, br, li, tr, dt, dd, pre, blockquote, h1, h2, h3, h4, h5, h6"


def readable(html: str) -> str:
    page = LexborHTMLParser(html)
    page.strip_tags(_UNREAD)
    for link in page.css("a[href]"):
        link.insert_after(f" ({link.attributes['href']})")
    for selector, gap in ((_BLOCKS, "\n"), ("td, th", "\t")):
        for node in page.css(selector):
            node.insert_after(gap)
    lines = (line.rstrip() for line in page.text().splitlines())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
