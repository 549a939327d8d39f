"""What goes with a job or a pod: code is carried in the journal, and state is refused there."""

import io
import sys
import zipfile

import pytest
from helpers import write

import acc_ray as acc
from acc_ray.client.setup import Wishes, make_setup
from acc_ray.config.project import Project
from acc_ray.tools.bundle import unpack
from acc_ray.tools.code import PortableCode

TOOLS = """
from pathlib import Path
import acc_ray as acc

@acc.tool(effect="read")
def price() -> str:
    from ledger import books
    return (Path(__file__).parent / "data" / "prices.csv").read_text() + "acc-config.yaml" + ".env"
"""
MOUNTS = """\
1 0 0:1 / / rw - overlay overlay rw
2 1 8:1 /var/lib/kubelet/pods/a/volumes/kubernetes.io~empty-dir/s {0}/scratch rw shared:1 - xfs /dev/sda4 rw
3 1 0:2 / {0}/memory rw - tmpfs tmpfs rw
4 1 8:16 / {0}/my\\040volume rw - ext4 /dev/rbd0 rw
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    folder = write(tmp_path / "working_dir_files" / "_ray_pkg_1" / "job_tools.py", TOOLS).parent
    for name in ("ledger/__init__.py", "ledger/books.py", "ledger/terms.txt", "data/prices.csv", "data/customers.csv"):
        write(folder / name, "")
    for name in ("other.py", "input.csv", ".env", "acc-config.yaml"):
        write(folder / name, "")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    yield folder
    sys.modules.pop("job_tools", None)


def set_up(home, **role):
    project, role = Project.load(), acc.Role("clerk", memory=False, **role)
    model = acc.Model("openai_compat", model="m", base_url="http://127.0.0.1:9")
    wishes = Wishes(False, None, False)
    return make_setup("s", project.home("s", home), [role], model, PortableCode(), wishes, project).deployment


def carried(deployment):
    return zipfile.ZipFile(io.BytesIO(deployment.artifacts[-1])).namelist()


def test_a_bundle_holds_what_the_tools_name_and_no_input_or_setting(job, home):
    first = set_up(home, tools=["job_tools:price"])
    package = ["ledger/__init__.py", "ledger/books.py", "ledger/terms.txt"]
    assert carried(first) == ["data/prices.csv", "job_tools.py", *package]
    write("input.csv", "more rows")
    assert set_up(home, tools=["job_tools:price"]).import_roots == first.import_roots
    write("ledger/books.py", "RATE = 2")
    assert set_up(home, tools=["job_tools:price"]).import_roots != first.import_roots


def test_a_pickled_tool_brings_the_modules_that_it_imports(job, home):
    script = {"__name__": "__main__"}
    exec("def look() -> str:\n    import other\n    return 'seen'", script)
    assert carried(set_up(home, tools=[acc.tool(effect="read")(script["look"])])) == ["other.py"]


def test_a_file_beside_a_module_of_no_package_travels_and_an_environment_or_a_private_key_does_not(job, home):
    write("data/till.py", TOOLS.replace('"data" / "prices.csv"', '"customers.csv" / "env"').replace("ledger", "json"))
    write("env/lib/site-packages/six.py", "")
    assert carried(set_up(home, tools=["data.till:price"])) == ["data/customers.csv", "data/till.py"]
    write("data/customers.csv", f"-----BEGIN PRIVATE KEY-----\n{'A' * 64}")
    with pytest.raises(acc.BadInput, match="a private key"):
        set_up(home, tools=["data.till:price"])


@pytest.mark.parametrize(
    "reading",
    [
        'HERE.glob("data/*.csv")',
        'os.listdir("data")',
        '(HERE / "data").iterdir()',
        'HERE / "data" / name',
        'f"data/{name}"',
    ],
)
def test_a_folder_that_is_listed_or_picked_from_travels_whole(job, home, reading):
    write("job_tools.py", f"import acc_ray as acc\n@acc.tool(effect='read')\ndef price() -> str:\n    return {reading}")
    assert carried(set_up(home, tools=["job_tools:price"])) == ["data/customers.csv", "data/prices.csv", "job_tools.py"]


def test_a_bundle_is_unpacked_read_only(job, home):
    content = set_up(home, tools=["job_tools:price"]).artifacts[-1]
    folder = unpack(lambda digest: content, "0" * 64, home / "cache")
    assert {path.stat().st_mode & 0o222 for path in (folder, *folder.rglob("*"))} == {0}


def test_a_secret_or_too_much_data_is_not_bundled(job, home, monkeypatch):
    monkeypatch.setenv("BANK", value := "sesame" * 3)
    write("data/prices.csv", value)
    with pytest.raises(acc.BadInput, match=r"prices.csv holds the value of \[secret:BANK\]"):
        set_up(home, tools=["job_tools:price"], secrets=["BANK"])
    write("data/prices.csv", bytes(33 * 2**20))
    with pytest.raises(acc.BadInput, match=r"Install large ones, such as .*prices.csv"):
        set_up(home, tools=["job_tools:price"])


def test_no_state_is_kept_in_a_jobs_folder(job, home):
    with pytest.raises(acc.BadInput, match="The home, state, is in the job's working directory"):
        set_up("state")
    with pytest.raises(acc.BadInput, match="The workspace of 'clerk', workspace, is in the job's"):
        set_up(home, tools=["fs_write"])


@pytest.mark.own_engine
def test_rhoai_refuses_storage_that_would_vanish_with_a_pod(tmp_path, monkeypatch, database):
    monkeypatch.setattr("acc_ray.config.storage.MOUNTS", write("mountinfo", MOUNTS.format(tmp_path)))
    monkeypatch.setenv("ACC_DEPLOY_MODE", "rhoai")
    for folder in ("image", "scratch", "memory"):
        with pytest.raises(acc.BadInput, match=r"would vanish with its pod.*or set journal.url"):
            set_up(tmp_path / folder / "home")
    assert set_up(tmp_path / "my volume" / "home").roles
    monkeypatch.setenv("ACC_JOURNAL_URL", database)
    with pytest.raises(acc.BadInput, match="or set ACC_JOURNAL_KEY"):
        set_up(tmp_path / "scratch" / "home")
    monkeypatch.setenv("ACC_JOURNAL_KEY", "k" * 32)
    assert set_up(tmp_path / "scratch" / "home").roles
