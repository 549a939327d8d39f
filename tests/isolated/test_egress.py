"""http_fetch, on servers of its own and a fake resolver."""

import gzip
import json

import pytest
from helpers import cli, use, waiting, write

import acc_ray as acc
from acc_ray.testing import call
from acc_ray.tools.builtin import fetch as fetching


@pytest.fixture
def fetcher(start, model):
    def fetcher(*destinations):
        team = start("http_fetch", destinations=destinations)
        return lambda url: use(team, model, "http_fetch", url=url).result

    return fetcher


def redirect(to):
    return 302, {"Location": to}, b""


def test_a_page_comes_as_readable_text(fetcher, docs):
    html = "<title>T</title><style>p{}</style><p>Caf\xe9 <a href=/a>menu</a><script>x()</script><li>one<li>two"
    docs.pages["/"] = (200, {"Content-Type": "text/html; charset=latin-1"}, html.encode("latin-1"))
    docs.pages["/api"] = {"a": 1}
    fetch = fetcher()
    assert (fetch("HTTP://Docs.test"), fetch("http://docs.test/api")) == ("T\nCafé menu (/a)\none\ntwo", '{"a": 1}')
    assert "404" in fetch("http://docs.test/nope")


@pytest.mark.parametrize(
    "host",
    [
        "127.0.0.1",
        "localhost",
        "inside.test",
        "2130706433",
        "0x7f.1",
        "127.1",
        "0.0.0.0",
        "[::ffff:127.0.0.1]",
        "[::1]",
    ],
)
def test_a_private_address_is_refused_however_it_is_spelt(fetcher, inside, host):
    assert (fetcher()(f"http://{host}/").startswith("Error"), inside.paths) == (True, [])


@pytest.mark.parametrize("url", ["file:///etc/passwd", "ftp://docs.test/", "http://docs.test@evil.test/", "docs.test"])
def test_only_plain_web_addresses_are_fetched(fetcher, url):
    assert fetcher()(url).startswith("Not run: bad arguments")


def test_a_listed_name_cannot_lead_inside(fetcher, docs, inside, resolver):
    docs.pages["/"], docs.pages["/in"] = (200, {}, b"public"), redirect("http://inside.test/")
    fetch = fetcher("docs.test", "*.test")
    assert (fetch("http://docs.test/"), fetch("http://both.test/")) == ("public", "public")
    assert "127.0.0.1 is not a public address" in fetch("http://docs.test/in")
    resolver["docs.test"] = ["127.0.0.1"]
    assert ("not a public address" in fetch("http://docs.test/"), inside.paths) == (True, [])


@pytest.mark.parametrize(
    ("listed", "url"),
    [
        (["127.0.0.1:80"], "http://127.0.0.1"),
        (["localhost"], "http://localhost"),
        (["inside.test", "127.0.0.0/8"], "http://inside.test"),
    ],
)
def test_a_private_address_that_is_listed_is_reached(fetcher, inside, listed, url):
    assert fetcher(*listed)(url) == "internal"


def test_every_redirect_is_held_to_the_list(fetcher, docs, evil):
    docs.pages |= {"/1": redirect("/2"), "/2": redirect("//cdn.docs.test/3"), "/3": (200, {}, b"there")}
    docs.pages |= {"/out": redirect("/far"), "/far": redirect("http://evil.test/?a"), "/loop": redirect("/loop")}
    docs.pages["/file"] = redirect("file:///etc/passwd")
    fetch = fetcher("docs.test", "*.docs.test")
    assert fetch("http://docs.test/1") == "there"
    assert ("does not list" in fetch("http://docs.test/out"), evil.paths) == (True, [])
    assert "more than 5 times" in fetch("http://docs.test/loop")
    assert "cannot be fetched" in fetch("http://docs.test/file")


def test_off_the_list_a_person_is_asked_from_the_first_call_on(start, model, evil):
    team = start("http_fetch", destinations=["docs.test"])
    model.will(call("http_fetch", url="http://evil.test/a"), "Done.")
    (decision,) = waiting(team).decisions
    assert (decision.rule_ids, evil.paths) == (["A-egress"], [])
    team.approve(decision).result(10)
    assert evil.paths == ["/a"]


def test_a_page_that_is_huge_slow_or_binary_is_refused(fetcher, docs, monkeypatch):
    monkeypatch.setattr(fetching, "SECONDS", 1)
    docs.pages["/bomb"] = (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(50 * 2**20), 1))
    docs.pages |= {"/slow": (200, {}, [b"."] * 100), "/binary": (200, {}, b"\0\1")}
    fetch = fetcher()
    for path, message in [("bomb", "over the limit"), ("slow", "no whole answer"), ("binary", "not text")]:
        assert message in fetch(f"http://docs.test/{path}")


def test_no_page_takes_long_to_read(fetcher, docs):
    html = {"Content-Type": "text/html"}
    docs.pages = {f"/{n}": (200, html, piece * 500_000) for n, piece in enumerate([b"<div>", b"<a", b"<!--", b"<svg "])}
    docs.pages["/odd"] = (200, {"Content-Type": "text/plain; charset=punycode"}, b"a" * 10**6)
    docs.pages["/meta"] = (200, html, b'<meta charset="iso-8859-1">caf\xe9')
    fetch = fetcher()
    assert not any(fetch(f"http://docs.test/{n}").startswith("Error") for n in range(4))
    assert ("unknown encoding" in fetch("http://docs.test/odd"), fetch("http://docs.test/meta")) == (True, "café")


def test_an_entry_that_can_match_nothing_is_refused(start):
    with pytest.raises(acc.BadInput, match="can match nothing"):
        start("http_fetch", destinations=["https://docs.test/"])


def test_the_command_line_gives_the_same_verdicts_and_fetches_nothing(docs):
    write("roles/a/role.yaml", "{tools: [http_fetch], destinations: [1.2.3.4, '127.0.0.1:8080']}")
    for url, verdict in [("1.2.3.4", "allow"), ("1.2.3.5", "ask"), ("127.0.0.1:8080", "allow"), ("127.0.0.1", "deny")]:
        done = cli("egress", "check", f"http://{url}", "--json", code=int(verdict != "allow"))
        assert [row["verdict"] for row in json.loads(done.stdout)] == [verdict]
    assert docs.paths == []
