"""The constitution, as built and as run."""

import json
import subprocess

import msgspec
import pytest
from helpers import ROOT, ending, program, write
from hypothesis import given
from hypothesis import strategies as st

import acc_ray as acc
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.decisions import Action
from acc_ray.core.hosts import may_connect
from acc_ray.core.roles import MODES, PinnedRole, ToolSpec
from acc_ray.core.task import begin
from acc_ray.governance import wasm
from acc_ray.governance.gate import Gate, gate_data, gate_input
from acc_ray.governance.wasm import Instance, Policy, PolicyError
from acc_ray.testing import call
from acc_ray.tools.builtin.team import ask_spec

POLICY = Policy.load()
FIELDS = {"properties": {"x": {}}}
TOOLS = [
    *(ToolSpec(effect, effect=effect, parameters=FIELDS) for effect in ("read", "edit", "write")),
    ToolSpec("risky", effect="read", risk="high", parameters=FIELDS),
    ToolSpec("fetch", effect="read", destination="x", parameters=FIELDS),
]
STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


def question(role, tool, args=None, mode=None, tainted=False, approved=False):
    accepted = ev.TaskAccepted(ev.Request("r", "hi", mode=mode), taint=("input",) * tainted)
    return gate_input(role, Action("tool", "1.0", tool, args or {}), begin("t", accepted), approved, 0)


def decide(role, *arguments, **options):
    return Gate(POLICY, role, Control()).decide_all([question(role, *arguments, **options)])[0]


def role(**fields):
    return PinnedRole("r", tools=TOOLS, **fields)


@pytest.mark.parametrize(
    ("tool", "row"),
    [
        ("read", "allow allow allow allow"),
        ("edit", "deny ask allow allow"),
        ("write", "deny ask ask allow"),
        ("risky", "deny ask ask ask"),
        ("unknown", "deny deny deny deny"),
    ],
)
def test_the_mode_table(tool, row):
    assert [decide(role(mode=mode), tool).verdict for mode in MODES] == row.split()
    assert [decide(role(), tool, mode=mode).verdict for mode in MODES] == row.split()


@pytest.mark.parametrize(
    ("tests", "fires", "clears"),
    [
        ({"gt": 10}, [11, 10.5, 10**30, "10.01", "0x1", "", None, True, {}], [10, -1, 9.99, "9.50"]),
        ({"gte": 1, "lt": 5}, [1, 4.5], [0, 5]),
        ({"lte": 0.5}, [0.5, 0, 1e-9], [0.51, 1e30]),
        ({"eq": "a"}, ["a", 1, ["a"]], ["b", "A", None]),
        ({"eq": 1}, [1, 1.0, "1"], [2]),
        ({"ne": "a"}, ["b", 1, None], ["a"]),
        ({"in": ["a", "b"]}, ["a", 1], ["c"]),
        ({"not_in": ["a", 1]}, ["c", None], ["a", 1]),
        ({"contains": "Bär"}, ["ein BÄR", ["x", "bär"], 5], ["bar", ["x"], []]),
        ({"prefix": "/etc"}, ["/etc/passwd", 5], ["/home"]),
        ({"matches": r"\d{4}"}, ["a\n1234", 'q"\\ 1234', 1234, "\0 1234"], ["123"]),
        ({"contains": 'say "é"\n'}, ['I say "é"\n!'], ['say "é" ']),
    ],
)
def test_a_rule_fires_unless_a_test_is_shown_to_fail(tests, fires, clears):
    ruled = role(rules=[acc.Rule("mine", tool="read", when={"x": tests}, then="deny")])
    assert [x for x in fires if decide(ruled, "read", {"x": x}).rule_ids != ("mine",)] == []
    assert [x for x in clears if decide(ruled, "read", {"x": x}).verdict != "allow"] == []
    assert decide(ruled, "read", {}).verdict == "deny"


def test_a_rule_reads_nested_fields():
    ruled = role(rules=[acc.Rule("mine", when={"x.total": {"gt": 5}}, then="ask")])
    assert [decide(ruled, "read", {"x": {"total": n}}).verdict for n in (5, 6)] == ["allow", "ask"]


@pytest.mark.parametrize(
    ("place", "verdict"),
    [
        ("https://api.example.com/x?q=a,b", "allow"),
        ("EXAMPLE.org", "allow"),
        ("https://xn--bcher-kva.example", "allow"),
        ("https://strasse.example", "ask"),
        ("ada@example.org", "allow"),
        ("https://evilexample.com", "ask"),
        ("https://example.org@evil.test/", "ask"),
        ("https://evil.test\\@example.org/", "ask"),
        ("eve@evil.test,ada@example.org", "ask"),
        ("ada@example.org/@evil.test", "ask"),
        ("evil.test://example.org", "ask"),
        (["example.org"], "ask"),
    ],
)
def test_a_tainted_task_asks_before_a_destination_that_is_not_listed(place, verdict):
    listing = role(destinations=["*.example.com", "example.org", "bücher.example", "straße.example"])
    assert decide(listing, "fetch", {"x": place}, tainted=True).verdict == verdict
    assert decide(listing, "fetch", {"x": place}).verdict == "allow"


numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from(["1", "-2.50"])
values = st.recursive(
    st.none() | st.booleans() | numbers | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)
conditions = st.one_of(
    st.dictionaries(
        st.sampled_from(["gt", "gte", "lt", "lte", "eq", "ne"]), st.integers(-5, 5), min_size=1, max_size=2
    ),
    st.dictionaries(st.sampled_from(["contains", "prefix", "eq"]), st.text(max_size=2), min_size=1, max_size=1),
    st.dictionaries(st.sampled_from(["in", "not_in"]), st.lists(st.integers(-2, 2)), min_size=1, max_size=1),
    st.just({"matches": r"^\w+$"}),
)
rules = st.builds(
    lambda c, then: acc.Rule("mine", when={"x": c}, then=then), conditions, st.sampled_from(["ask", "deny"])
)
situations = st.fixed_dictionaries(
    {
        "tool": st.sampled_from([tool.name for tool in TOOLS] + ["unknown"]),
        "args": st.fixed_dictionaries({}, optional={"x": values}),
        "mode": st.sampled_from(MODES),
        "tainted": st.booleans(),
        "approved": st.booleans(),
    }
)


@given(rules, situations)
def test_a_rule_can_only_narrow_and_whatever_is_not_allowed_names_a_rule(rule, situation):
    ruled, bare = decide(role(rules=[rule]), **situation), decide(role(), **situation)
    assert STRICTNESS[ruled.verdict] >= STRICTNESS[bare.verdict]
    assert ruled.verdict == "allow" or ruled.rule_ids
    assert not ruled.error


@given(situations)
def test_an_approval_never_overrides_a_denial(situation):
    without, approved = (decide(role(), **situation | {"approved": flag}).verdict for flag in (False, True))
    assert approved == ("deny" if without == "deny" else "allow")


@given(st.lists(situations, min_size=2, max_size=20))
def test_decisions_made_together_are_those_made_alone(many):
    gate, inputs = Gate(POLICY, role(), Control()), [question(role(), **situation) for situation in many]
    assert gate.decide_all(inputs) == [gate.decide_all([each])[0] for each in inputs]


@pytest.mark.parametrize("field", msgspec.to_builtins(question(role(), "read")))
def test_a_missing_or_mistyped_field_is_a_denial(field):
    good = msgspec.to_builtins(question(role(), "read"))
    inputs = [{name: value for name, value in good.items() if name != field}, good | {field: [1]}]
    lines = Instance(POLICY, gate_data(role(), False)).evaluate("acc/decision", [*inputs, good]).splitlines()
    assert [json.loads(line)[0]["result"]["verdict"] for line in lines] == ["deny", "deny", "allow"]


@pytest.mark.parametrize(
    ("changes", "rules"),
    [({}, []), ({"cycle": None}, ["A-cycle"]), ({"hops": None}, ["A-hops"]), ({"hops": "1"}, ["A-hops"])],
)
def test_handing_on_needs_word_that_it_is_no_cycle_and_not_too_far(changes, rules):
    asker = PinnedRole("clerk", tools=[ask_spec("expert", "")])
    given = msgspec.structs.replace(question(asker, "ask_expert"), **changes)
    assert [*Gate(POLICY, asker, Control()).decide_all([given])[0].rule_ids] == rules


def test_a_large_input_is_judged_and_one_that_breaks_the_gate_denies_only_itself():
    ruled = role(rules=[acc.Rule("mine", when={"x": {"contains": "needle"}}, then="ask")])
    texts = ["x" * 4_000_000 + "needle", "hay", "\ud800", "hay"]
    rulings = Gate(POLICY, ruled, Control()).decide_all([question(ruled, "read", {"x": text}) for text in texts])
    assert [ruling.rule_ids for ruling in rulings] == [("mine",), (), ("A-error",), ()]


@pytest.mark.parametrize("answer", [PolicyError("trap"), b"[]\n", b'[{"result":true}]\n', b'[{"result":{}}]\n'])
def test_an_evaluator_that_fails_or_answers_nonsense_denies(start, model, shop, monkeypatch, answer):
    real = Instance.evaluate

    def evaluate(self, entry_point, inputs):
        if not model.prompts or not team.status().running:
            return real(self, entry_point, inputs)
        if isinstance(answer, Exception):
            raise answer
        return answer

    model.will(call("refund", order="A"), "Done.")
    team = start(*shop.tools())
    monkeypatch.setattr(Instance, "evaluate", evaluate)
    result = ending(team)
    assert (result.state, result.reason, result.skipped_calls[0].status) == ("blocked", "A-error", "denied")
    assert shop.refunds == []


@pytest.mark.parametrize("content", [None, b"not wasm"])
def test_a_missing_or_broken_constitution_stops_the_start(start, monkeypatch, tmp_path, content):
    path = tmp_path / "constitution.wasm"
    monkeypatch.setattr(wasm, "CONSTITUTION", write(path, content) if content else path)
    with pytest.raises(PolicyError, match="nothing runs without it"):
        start()


@pytest.fixture
def opa():
    return program("opa", "conda-forge (opa 1.17.0)")


def test_the_built_policy_is_current(opa, tmp_path):
    subprocess.run([ROOT / "policies/build.sh", tmp_path / "fresh.wasm"], check=True)
    assert (tmp_path / "fresh.wasm").read_bytes() == wasm.CONSTITUTION.read_bytes(), "run `make policy` with opa 1.17.0"


def test_the_built_policy_agrees_with_opa_eval(opa, tmp_path):
    cases = []

    @given(rules, st.lists(situations, min_size=5, max_size=5), st.integers(0, 9))
    def collect(rule, many, die):
        ruled = role(rules=[rule], destinations=["a"])
        inputs = [msgspec.to_builtins(question(ruled, **each)) for each in many]
        inputs.append(inputs[0] | {"kind": "input", "tool": "input", "steps": die * 5, "millis": die * 250_000})
        cases.extend({"data": gate_data(ruled, die == 3), "input": each} for each in inputs)

    collect()
    query = (
        "[d | some c in input; i := c.input; r := c.data.role; s := c.data.stopped; "
        "d := data.acc.decision with input as i with data.role as r with data.stopped as s]"
    )
    command = [opa, "eval", "--data", ROOT / "policies/constitution.rego", "--stdin-input", "--format", "raw", query]
    expected = json.loads(subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True).stdout)
    found = [json.loads(Instance(POLICY, c["data"]).evaluate("acc/decision", [c["input"]]))[0]["result"] for c in cases]
    assert [(case, a, b) for case, a, b in zip(cases, found, expected, strict=True) if a != b] == []
    assert {decision["verdict"] for decision in found} == {"allow", "ask", "deny"}


@pytest.mark.parametrize(
    "address",
    [
        "10.0.0.1",
        "100.64.0.1",
        "169.254.1.1",
        "224.0.0.1",
        "fe80::1",
        "fd00::1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
        "::a00:1",
        "1",
    ],
)
def test_an_address_that_is_not_public_may_be_dialled_only_if_it_is_listed(address):
    assert not may_connect("a.example", address, 80, ["a.example", "10.0.0.1:443", "192.168.0.0/16"])
    assert may_connect("a.example", address, 80, ["0.0.0.0/0", "::/0"]) == (address != "1")
