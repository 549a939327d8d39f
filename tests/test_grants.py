"""Capabilities, and grants that are narrowed from one another."""

import time
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import acc_ray as acc
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.grants import allows, parse
from acc_ray.core.keys import ARBITER

LIMITS = {
    "max_hops": st.sampled_from("12"),
    "min_eval": st.sampled_from(["0.5", "0.9"]),
    "topic": st.sampled_from("ab"),
}
URIS = st.builds(
    lambda action, id, limits: ":".join(["dna", action, "agent", id, *map("=".join, limits.items())]),
    st.sampled_from(["read", "write", "exec"]),
    st.sampled_from(["*", "sha256:a", "b"]),
    st.fixed_dictionaries({}, optional=LIMITS),
)
WISHES = [
    parse(f"dna:{action}:agent:{id}:max_hops={hops}:min_eval={rate}:topic={topic}")
    for action in ("read", "pull", "write", "exec")
    for id in ("sha256:a", "b", "c")
    for hops in (1, 2, 3)
    for rate in (0.1, 0.5, 0.9)
    for topic in "ab"
]


@settings(max_examples=500)
@given(URIS, URIS)
def test_what_counts_as_narrower_never_covers_more(parent, child):
    parent = parse(parent)
    if parent.covers(narrower := parse(child).under(parent)):
        assert all(parent.covers(wish) for wish in WISHES if narrower.covers(wish))


def test_a_derived_grant_never_allows_more_than_its_parent_whatever_was_signed(start):
    key, allowed = start()._journal.key(ARBITER), []

    @settings(max_examples=40)
    @given(st.lists(st.tuples(URIS, st.sampled_from([5, 20, 20])), min_size=2, max_size=3))
    def check(chain):
        control, before = Control(keys={ARBITER: key.public}), WISHES[::5]
        for n, (uri, expires) in enumerate(chain, 1):
            grant = control.sign(key, ev.GrantSigned(f"{n}", "x", (uri,), expires, "me", parent=f"{n - 1 or ''}"))
            control.apply(n, grant)
            now = [wish for wish in WISHES[::5] if allows(control, grant, wish, 10)]
            assert {*now} <= {*before}
            before = now
        allowed.extend(before)

    check()
    assert allowed


@given(URIS | st.text("dna:read=*1. \n", max_size=40) | st.builds("{}:{}".format, URIS, st.text(max_size=12)))
def test_any_text_is_refused_or_reads_the_same_again(text):
    with suppress(acc.BadInput):
        assert parse(str(parse(text))) == parse(text)


def test_narrowing_expiry_and_a_revocation_that_reaches_down(start):
    grants = start(replicas=2).grants
    root = grants.mint("drive:write:personal", "clerk-1")
    child = grants.narrow(root, "drive:read:default:main:topic=tax", "clerk-2")
    leaf, brief = (grants.narrow(child, "drive:read:personal", expires_in=seconds) for seconds in (60, 0.01))
    with pytest.raises(acc.BadInput, match="would allow more"):
        grants.narrow(child, "drive:write:personal")
    time.sleep(0.02)
    wishes = [(leaf, "tax"), (leaf, "law"), (brief, "tax")]
    assert [grants.allows(id, f"drive:read:personal:topic={topic}") for id, topic in wishes] == [True, False, False]
    assert (grants.revoke(root), grants.allows(leaf, "drive:read:personal:topic=tax")) == (3, False)


def test_a_grant_of_the_drive_opens_no_gateway_and_none_is_minted_for_it(start):
    team = start()
    team.grants.mint("drive:exec:swarm:*", "clerk-1")
    assert (team.access.list(), team.access.admitted("clerk-1")) == ([], None)
    with pytest.raises(acc.BadInput, match="acc access"):
        team.grants.mint("gateway:operator:role:*", "clerk-1")
