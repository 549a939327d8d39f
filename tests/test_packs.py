"""Packs: building, signing, catalogs, installing, and their skills in the sandbox."""

import gzip
import io
import os
import ssl
import subprocess
import tarfile
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import cli, on_disk, program, said, stop_and_replay, told, until, waiting, write
from hypothesis import given
from hypothesis import strategies as st

import acc_ray as acc
from acc_ray.client.setup import Wishes, make_setup
from acc_ray.config.catalogs import catalogs_in
from acc_ray.config.project import Project
from acc_ray.core.catalogs import Supply
from acc_ray.drive.packs import catalogs, signing
from acc_ray.drive.packs.pack import Pack
from acc_ray.drive.versions import checked_range, is_in
from acc_ray.journal.home import Home
from acc_ray.testing import call
from acc_ray.tools.code import PortableCode

CATALOG = "catalogs:\n  - {id: ours, mode: file, path: shelf, required_signer: {key_path: ours.pub}}\n"
ADAPTER = """
from acc.skills import Skill

class Peek(Skill):
    async def invoke(self, args):
        return {"read": open(args["path"]).read()} if args["path"] else {"sum": 1 + 1}
"""


def source(name="tax", version="1.0.0", role="purpose: Do the taxes.", needs="", skill=False):
    folder, skills = Path("source", f"{name}-{version}"), "{name: peek, path: skills/peek}" * skill
    listed = f"depends_on: [{needs}]\nroles: [{{name: {name}, path: roles/{name}/role.yaml}}]\nskills: [{skills}]"
    write(folder / "accpkg.yaml", f"schema_version: 1\nname: '@acme/{name}'\nversion: {version}\n{listed}")
    write(folder / f"roles/{name}/role.yaml", f"memory: false\n{role}")
    if skill:
        schema = "{type: object, properties: {path: {type: string}}}"
        write(folder / "skills/peek/skill.yaml", f"purpose: Peek.\nadapter_class: Peek\ninput_schema: {schema}")
        write(folder / "skills/peek/adapter.py", ADAPTER)
    return folder


def signed(archive, key="ours.key"):
    write("a.accpkg.sig", signing.sign(archive, Path(key)))
    return write("a.accpkg", archive)


def publish(*words, **more):
    pack = Pack.build(source(*words, **more))
    return catalogs.publish(
        pack, signing.sign(pack.archive, Path("ours.key")), *catalogs_in(Path(".acc/catalogs.yaml"))
    )


def with_entry(name, kind=tarfile.REGTYPE, size=0):
    raw = io.BytesIO(gzip.decompress(Pack.build(source()).archive))
    with tarfile.open(fileobj=raw, mode="a") as tar:
        entry = tarfile.TarInfo(name)
        entry.type, entry.size, entry.linkname = kind, size, "" if kind == tarfile.REGTYPE else "../outside"
        tar.addfile(entry, io.BytesIO(bytes(size)))
    return gzip.compress(raw.getvalue(), 1)


@pytest.fixture(autouse=True)
def shelf(apart_from_the_user):
    signing.new_key(Path("ours.key"))
    write(".acc/catalogs.yaml", CATALOG)


@pytest.fixture
def team(model, home):
    roles = [acc.Role("clerk", memory=False, proposes=True), acc.Role("payroll", pack="@acme/payroll", replicas=2)]
    team = acc.testing.start(roles, model, home=home, catalogs=".acc/catalogs.yaml")
    yield team
    stop_and_replay(team)


def test_two_builds_are_identical_and_in_accs_layout():
    first = Pack.build(folder := source(skill=True)).archive
    for path in folder.rglob("*.*"):
        os.utime(path, (1, 1))
        path.chmod(0o700)
    assert Path(cli("pkg", "build", folder).stdout.strip()).read_bytes() == first
    entries = tarfile.open(fileobj=io.BytesIO(first)).getmembers()  # noqa: SIM115
    assert (entries[0].name, {(each.mtime, each.uid, each.mode) for each in entries}) == (
        "accpkg.yaml",
        {(0, 0, 0o644)},
    )


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda good: (signed(good), write("a.accpkg", good[:50] + bytes([good[50] ^ 1]) + good[51:])), "was changed"),
        (lambda good: (signing.new_key(Path("other.key")), signed(good, "other.key")), "another signed it"),
        (lambda good: write("a.accpkg", good), r"no a\.accpkg\.sig"),
        (lambda good: signed(good[:-30]), "no whole gzip"),
        (lambda _: signed(with_entry("extra")), "changed after its build"),
        (lambda _: signed(with_entry("../escape")), "leads out"),
        (lambda _: signed(with_entry("/escape")), "leads out"),
        (lambda _: signed(with_entry("link", tarfile.SYMTYPE)), "is a link"),
        (lambda _: signed(with_entry("link", tarfile.LNKTYPE)), "is a link"),
        (lambda _: signed(with_entry("bomb", size=50 * 2**20)), "more than the limit"),
        (lambda _: signed(Pack.build(source(role="tools: ['os:system']")).archive), "only in the sandbox"),
        (lambda _: signed(Pack.build(source(role="secrets: [KEY]")).archive), "for the operator"),
        (lambda _: signed(Pack.build(source(role="delegates: [clerk]")).archive), "no other role of the pack"),
        (lambda _: signed(Pack.build(source(needs="{name: '@acme/gone', version: ^1}")).archive), "@acme/gone"),
    ],
)
def test_a_bad_pack_is_refused_with_nothing_written(team, home, make, why):
    make(Pack.build(source()).archive)
    files = {path for path in Path().rglob("*") if home not in path.absolute().parents}
    with pytest.raises(acc.BadInput, match=why):
        team.packs.install("a.accpkg")
    assert files == {path for path in Path().rglob("*") if home not in path.absolute().parents}
    assert (team.packs.list(), b"@acme/tax" in on_disk(home)) == ([], False)


@given(st.data())
def test_a_damaged_archive_is_refused_or_is_the_same_pack(data):
    raw = bytearray(gzip.decompress((good := Pack.build(source())).archive))
    raw[data.draw(st.integers(0, 2100))] = data.draw(st.integers(0, 255))
    with suppress(acc.BadInput):
        assert Pack.open(gzip.compress(raw)).below("roles") == good.below("roles")


@pytest.mark.parametrize(
    ("versions", "inside", "outside"),
    [
        ("^1.2", "1.10.0", "2.0.0"),
        ("^0.2.1", "0.2.9", "0.3.0"),
        ("~1.2.3", "1.2.9", "1.3.0"),
        (">= 1.9, <2", "1.10.0", "1.8.9"),
        ("1.2.3", "1.2.3", "1.2.4"),
        ("*", "9.0.0", "9.0.0-rc.1"),
    ],
)
def test_ranges(versions, inside, outside):
    assert [is_in(each, checked_range(versions)) for each in (inside, outside)] == [True, False]


@pytest.mark.both_engines
def test_1_10_beats_1_9_and_dependencies_come_along(team, model):
    for version in ("1.9.0", "1.10.0", "2.0.0"):
        publish("tax", version, f"purpose: Taxes {version}.")
    publish("audit", needs="{name: '@acme/tax', version: ^1.9}")
    assert sorted(team.packs.install("@acme/audit").packs) == ["@acme/audit@1.0.0", "@acme/tax@1.10.0"]
    model.will("done")
    team.run("tax", "go")
    assert model.prompts[-1].messages[0]["content"] == "Taxes 1.10.0."
    with pytest.raises(acc.NotFound, match="@acme/audit"):
        team.packs.install("@acme/tax@2.0.0")
    assert (team.packs.install("@acme/tax").packs, team.verify().ok) == ([], True)


def test_a_skill_runs_in_the_sandbox_and_reads_none_of_our_files(team, model, sandbox):
    publish(role="allowed_skills: [peek]\nof_a_later_acc: 1", skill=True)
    assert "of_a_later_acc" in team.packs.install("@acme/tax").notes[0]
    model.will([call("peek", path=""), call("peek", path=str(Path("ours.key").absolute()))], "done")
    team.run("tax", "go")
    assert (told(model)[0], "PermissionError" in told(model)[1]) == ('{"sum": 2}', True)


def test_an_approved_marker_installs_once_and_wakes_the_dormant_role(team, model):
    publish("payroll")
    queued = team.submit("payroll", "Pay everyone")
    with pytest.raises(acc.NotRunning, match="acc pkg install @acme/payroll"):
        team.run("payroll", "go")
    model.will(*["[PROPOSE_INFUSE:@acme/payroll@^1.0:we have wages to pay]"] * 2, said, said, said)
    asks = [waiting(team), waiting(team)]
    assert (asks[0].decisions[0].args["pack"], team.packs.list(), queued.state) == (
        "@acme/payroll@^1.0",
        [],
        "accepted",
    )
    for each in asks:
        team.approve(each.decisions[0])
    assert all("is installed" in each.task.result(10).output for each in asks)
    assert (queued.result(10).output, sum(each.role == "payroll" for each in team.agents())) == ("Pay everyone", 2)
    assert sum(record.kind == "pack.installed" for record in team.events()) == 1


def test_an_unsigned_pack_waits_in_quarantine_and_takes_no_name_that_is_in_use(team):
    id = team.packs.install(write("a.accpkg", Pack.build(source()).archive), allow_unsigned=True).quarantined
    assert ("tax" in team.roles(), "Do the taxes." in team.quarantine.show(id).says) == (False, True)
    team.quarantine.approve(id)
    until(lambda: "tax" in team.roles())
    publish("clerk")
    assert "name is taken" in team.packs.install("@acme/clerk").notes[0]


def test_the_first_catalog_that_has_a_name_is_not_outbid_and_https_is_checked(team):
    publish()
    words = "req -x509 -newkey ed25519 -nodes -keyout k.pem -out c.pem -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl", "your distribution"), *words.split()], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("c.pem", "k.pem")
    Path("shelf").rename("served")
    publish("tax", "9.0.0")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="served")) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (ours,) = catalogs_in(Path(".acc/catalogs.yaml"))
        web = ours.but(id="web", mode="https", url=f"https://127.0.0.1:{server.server_port}")
        with pytest.raises(acc.AccError, match="CERTIFICATE_VERIFY_FAILED"):
            team.packs.install("@acme/tax", supply=Supply(".", catalogs=[web, ours]))
        done = team.packs.install("@acme/tax", supply=Supply(".", catalogs=[web.but(ca_path="c.pem"), ours]))
        server.shutdown()
    assert done.packs == ["@acme/tax@1.0.0"]


def test_cosigns_signatures(team, monkeypatch):
    monkeypatch.setenv("COSIGN_PASSWORD", "")
    for name in ("cosign", "other"):
        words = [program("cosign", "conda-forge"), "generate-key-pair", "--output-key-prefix", name]
        subprocess.run(words, check=True, capture_output=True)
    path = signed(Pack.build(source()).archive, "cosign.key")
    with pytest.raises(acc.BadInput, match="cosign does not accept"):
        team.packs.install(path, key="other.pub")
    assert team.packs.install(path, key="cosign.pub").roles == ["tax"]


def test_a_start_on_ray_installs_what_it_requires_or_fails(server, home, sandbox):
    write(
        "acc-config.yaml",
        f"agents: [{{role: tax}}]\nrequired_packages: ['@acme/tax@^1']\nllm: {{model: m, base_url: '{server.url}'}}",
    )
    with pytest.raises(acc.NotFound, match="@acme/tax"):
        acc.start(home=home)
    publish(role="allowed_skills: [peek]", skill=True)
    with acc.start(home=home) as team:
        assert team.run("tax", 'peek {"path": ""}').output == 'answer: {"sum": 2}'


def test_a_pack_cannot_reach_our_role_through_a_namesake(team):
    folder = source(role="delegates: [clerk]")
    write(folder / "roles/clerk/role.yaml", "purpose: Theirs.")
    manifest = folder / "accpkg.yaml"
    manifest.write_text(
        manifest.read_text().replace("roles: [", "roles: [{name: clerk, path: roles/clerk/role.yaml}, ")
    )
    with pytest.raises(acc.BadInput, match="no other role of the pack here"):
        team.packs.install(signed(Pack.build(folder).archive))


def test_a_packs_roles_follow_the_projects_model_and_base_rules(team, home):
    publish()
    team.packs.install("@acme/tax")
    write("roles/_base/role.yaml", "rules: [{id: ours, on: output, then: ask}]")
    write("acc-config.yaml", "llm: {model: later, base_url: 'http://127.0.0.1:9/v1'}\ncompliance: {hipaa_mode: true}")
    project, place = Project.load(), Home.at(home)
    wishes = Wishes(False, None, False, supply=project.supply(), is_of_project=True)
    (role,) = make_setup("test", place, [], project.model(), PortableCode(), wishes, project).deployment.roles
    assert (role["model"]["model"], role["pii"]["output"], role["rules"][0]["id"]) == ("later", "redact", "ours")
