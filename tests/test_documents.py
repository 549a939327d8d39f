import pytest
from helpers import use, waiting, write
from hypothesis import given
from hypothesis import strategies as st
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

import acc_ray as acc
from acc_ray.testing import call
from acc_ray.tools.builtin.passages import PASSAGE_CHARS, passages_of


def pdf(path, *pages):
    def names(**entries):
        return DictionaryObject(
            {NameObject(f"/{k}"): NameObject(v) if isinstance(v, str) else v for k, v in entries.items()}
        )

    writer = PdfWriter()
    for text in pages:
        page, content = writer.add_blank_page(600, 800), DecodedStreamObject()
        content.set_data(f"BT /F 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page.update(names(Resources=names(Font=names(F=names(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")))))
        page.replace_contents(content)
    writer.write(path)


@pytest.fixture
def team(start, embedder, shop, workspace):
    return start("doc_ingest", "doc_retrieve", *shop.tools())


def test_each_kind_of_file_is_found_with_its_citation(team, model, workspace):
    write(workspace / "a.TXT", "\ufeffFirst line.\r\nThe boiler is serviced each autumn.")
    write(workspace / "b.md", "# Intro\nHello.\n\n## Leave\nStaff get 25 days of holiday.")
    write(workspace / "c.html", "<script>x</script><p>Parking is behind the <b>bakery</b>.")
    pdf(workspace / "d.pdf", "Contents", "The warranty lasts two years.")
    for name in ("a.TXT", "b.md", "c.html", "d.pdf"):
        assert use(team, model, "doc_ingest", path=name).status == "ok"
    questions = [
        "When is the heating checked?",
        "How much vacation?",
        "Where do cars go?",
        "How long is the guarantee?",
    ]
    assert [use(team, model, "doc_retrieve", query=question, k=1).result for question in questions] == [
        "[a.TXT, lines 1-2]\nFirst line.\nThe boiler is serviced each autumn.",
        "[b.md, Leave, lines 4-5]\n## Leave\nStaff get 25 days of holiday.",
        "[c.html, part 1]\nParking is behind the bakery.",
        "[d.pdf, page 2]\nThe warranty lasts two years.",
    ]


def test_a_new_version_replaces_the_old_and_others_see_only_what_is_shared(team):
    for text in ("# Old\nLunch is at 12.\n# More\nAnd tea.", "Lunch is at 13."):
        team.memory("clerk", "alice").ingest(write("menu.md", text))
    team.memory("clerk").ingest(write("all.md", "Lunch is free."), shared=True)
    found = {
        who: sorted(hit.text for hit in team.memory("clerk", who).recall("lunch", documents=True))
        for who in ("alice", "bob")
    }
    assert found == {"alice": ["Lunch is at 13.", "Lunch is free."], "bob": ["Lunch is free."]}


def test_a_passage_taints_its_reader(team, model):
    model.will(call("doc_retrieve", query="refunds"), call("refund", order="A"))
    assert "tool:doc_retrieve" in waiting(team).decisions[0].summary


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"%PDF-1.4 broken", "cannot be read"),
        (b"PK\3\4\0", "not a PDF, nor UTF-8"),
        (b" \n", "holds no text"),
        (b"a" * 2**25, "over the limit"),
    ],
    ids=["broken", "binary", "empty", "huge"],
)
def test_what_cannot_be_read_is_refused_with_its_cause(team, content, message):
    with pytest.raises(acc.BadInput, match=message):
        team.memory("clerk").ingest(write("file", content))


@given(st.lists(st.sampled_from(["# H\n", "word ", "\n", "\n\n", "```\n", "x" * 950, "long line " * 60]), min_size=1))
def test_passages_are_short_and_lose_nothing(pieces):
    whole = "a\n" + "".join(pieces)
    found = [text for _, text in passages_of("a.md", whole.encode())]
    assert "".join("".join(found).split()) == "".join(whole.split())
    assert max(map(len, found)) <= PASSAGE_CHARS + 1
