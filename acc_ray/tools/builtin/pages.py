"""The text of a web page. It builds no tree, since a page can be nested so that HTML's own rules take minutes."""

import codecs
import re
from html import unescape

# Python also has codecs such as punycode, whose time is quadratic.
_WEB_CODECS = re.compile(r"utf-(8|16)|ascii|iso8859|iso2022|cp\d|koi8|gb|big5|euc|shift_jis|mac-|tis")
_META_CHARSET = re.compile(rb"<meta[^>]{0,200}charset=[\"']?([\w-]+)", re.IGNORECASE)
_UNREAD = re.compile(
    r"<!--.*?(?:-->|\Z)|<(script|style|template|svg|noscript)\b.*?(?:</\1\s*>|\Z)", re.IGNORECASE | re.DOTALL
)
_TAG = re.compile(r"<([!?/]?[A-Za-z][\w:-]*+)([^<>]*+)>")
_HREF = re.compile(r"""\bhref\s*=\s*["']?([^"'\s]+)""", re.IGNORECASE)
_LINE_BREAKING = re.compile(r"/?(?:title|p|div|br|li|table|tr|dt|dd|pre|blockquote|h[1-6])")


def text_of(body: bytes, content_type: str, charset: str | None) -> str:
    """Raises ValueError if it is not text."""
    is_html = content_type == "text/html"
    if not charset and is_html and (declared := _META_CHARSET.search(body, 0, 2048)):
        charset = declared[1].decode()
    try:
        if not _WEB_CODECS.match(codec := codecs.lookup(charset or "utf-8").name):
            raise LookupError
    except LookupError:
        raise ValueError(f"it is in an unknown encoding, {charset!r:.40}") from None
    if "\0" in (text := body.decode(codec, errors="replace")):
        raise ValueError(f"it is not text, but {content_type!r:.80}")
    return _readable(text) if is_html else text


def _readable(html: str) -> str:
    link = ""

    def in_place_of(tag: re.Match[str]) -> str:
        nonlocal link
        match tag[1].lower():
            case "a":
                link = f" ({href[1]})" if (href := _HREF.search(tag[2])) else ""
            case "/a":
                target, link = link, ""
                return target
            case "td" | "th":
                return "\t"
            case name if _LINE_BREAKING.fullmatch(name):
                return "\n"
        return ""

    lines = unescape(_TAG.sub(in_place_of, _UNREAD.sub("", html))).splitlines()
    return "\n".join(filter(None, map(str.rstrip, lines)))
