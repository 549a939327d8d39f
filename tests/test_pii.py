from helpers import ending, on_disk, told, use, waiting, write
from hypothesis import given
from hypothesis import strategies as st

import acc_ray as acc
from acc_ray.config.project import Project
from acc_ray.core.pii import redact
from acc_ray.testing import ScriptedModel, call

KINDS = (*acc.Pii().kinds, "ip")
SAMPLES = {
    "ada.l+x@mail.example.org": "<EMAIL>",
    "4111 1111 1111 1111": "<CARD>",
    "378282246310005": "<CARD>",
    "DE89 3704 0044 0532 0130 00": "<IBAN>",
    "BE68 5390 0754 7034": "<IBAN>",
    "078-05-1120": "<SSN>",
    "+44 20 7946 0958": "<PHONE>",
    "(415) 555-0132": "<PHONE>",
    "192.168.0.12": "<IP>",
}


@given(
    st.sampled_from([*SAMPLES]),
    st.sampled_from(["", "to ", '"', "a\\n", "é: ", "2024-01-15 ", "order 3021 ", "BA12 "]),
    st.sampled_from(["", ".", " then", ", 12"]),
)
def test_each_form_is_found_in_any_company(sample, before, after):
    assert redact(before + sample + after, KINDS) == before + SAMPLES[sample] + after


def test_other_numbers_are_left_alone():
    text = "4111 1111 1111 1112, 2024-01-15 10:30, 3.14159265358979, v1.2.3.4.5, 1700000000000, 1,234,567.89, @ada"
    text += ", git@host.example:a/b.git, icon@2x.png, +1234567.89 USD"
    assert redact(text, KINDS) == text


def test_the_model_reads_no_personal_data(start, model, shop):
    model.will(call("lookup", key="x ada@example.org"), "Mail help@shop.example.")
    team = start(*shop.tools(), purpose="We are help@shop.example.", pii=acc.Pii(input="redact"))
    assert team.run("clerk", {"card": "4111111111111111"}).output == "Mail help@shop.example."
    assert [m["content"] for m in model.prompts[0].messages] == ["We are help@shop.example.", '{"card":"<CARD>"}']
    assert told(model) == ["value-of-x <EMAIL>"]


def test_an_answer_is_redacted_before_it_is_streamed_or_stored(start, home):
    model = ScriptedModel(["Call (415) 555-0132 now", '{"to": "ada\\u0040example.org"}'], delay=0.06)
    team = start(on=model, pii="redact")
    assert ["".join(team.submit("clerk", "go").stream()) for _ in range(2)] == ["Call <PHONE> now", '{"to":"<EMAIL>"}']
    assert b"555-0132" not in on_disk(home)


def test_a_structured_answer_keeps_its_shape(start, model):
    model.will({"a@example.org": 1, "b@example.org": 4111111111111111})
    output = start(output={"type": "object"}, pii="redact").run("clerk", "go").output
    assert output == {"<EMAIL>": 1, "<EMAIL> 2": "<CARD>"}


def test_labels_are_not_written_over_the_data_that_they_hide(start, model, workspace):
    file, team = write(workspace / "a.csv", "ada@example.org,old"), start("fs_write", pii="redact")
    assert [use(team, model, "fs_write", path=path, content="<EMAIL>,new").status for path in ("a.csv", "b")] == [
        "error",
        "ok",
    ]
    assert file.read_text() == "ada@example.org,old"


def test_deny_and_ask_are_rules_of_the_gate(start, model):
    model.will("It is ada@example.org", "Nothing personal.")
    team = start(pii={"input": "deny", "output": "ask"})
    assert (ending(team, "My SSN is 078-05-1120").reason, model.prompts) == ("pii-input", [])
    (decision,) = waiting(team).decisions
    assert (decision.rule_ids, decision.args["pii"]) == (["pii-output"], "email")
    assert team.run("clerk", "go").output == "Nothing personal."


def test_hipaa_mode_redacts_answers():
    write("acc-config.yaml", "compliance: {hipaa_mode: true}")
    assert Project.load().completed(acc.Role("a")).pii.output == "redact"
