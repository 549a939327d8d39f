import os
import signal
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import hypothesis
import pytest
from doors import gateway
from helpers import Cast, ChatServer, missing, serving, stop_and_replay
from postgres import find_programs, postgres
from shop import Shop
from world import World

import acc_ray as acc
from acc_ray.core.errors import ModelError
from acc_ray.governance import secrets
from acc_ray.models.embedded.files import embedder_files, prepare
from acc_ray.runtime.cluster import Cluster
from acc_ray.runtime.holder import free_port
from acc_ray.testing import local
from acc_ray.tools.sandbox.run import landlock_abi

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a background job, and its children
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="run every test on PostgreSQL, and not only some")


def pytest_collection_modifyitems(items):
    """The longest files first, so that no process is left with one at the end."""
    items.sort(key=lambda item: item.path.stem not in ("test_cli", "test_docs", "test_isolated", "test_lifetime"))


def pytest_generate_tests(metafunc):
    """Tests that see to their engine themselves are marked `own_engine`."""
    marked = metafunc.definition.get_closest_marker
    if not marked("own_engine"):
        if metafunc.config.getoption("--postgres"):
            metafunc.parametrize("engine", ["postgres"], indirect=True)
        elif marked("both_engines"):
            metafunc.parametrize("engine", ["sqlite", "postgres"], indirect=True)


@pytest.fixture(autouse=True)
def engine(request, monkeypatch, apart_from_the_user):
    if getattr(request, "param", "sqlite") == "sqlite":
        return "sqlite"
    monkeypatch.setenv("ACC_JOURNAL_URL", url := request.getfixturevalue("database"))
    monkeypatch.setattr(acc.testing, "start", partial(acc.testing.start, journal=url))
    return "postgres"


@pytest.fixture(scope="session")
def database_server():
    if not find_programs():
        missing("PostgreSQL's server is not installed. Get it from the package postgresql, or from conda-forge.")
    with postgres(durable=False) as server:
        yield server


@pytest.fixture
def database(database_server):
    url = database_server.new_database()
    yield url
    database_server.sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture(autouse=True)
def apart_from_the_user(tmp_path, monkeypatch):
    """No test reads the user's settings, or joins a Ray cluster that they have running."""
    for name in os.environ.keys() - {"ACC_CACHE"}:
        if name.startswith(("ACC_", "OTEL_", "TRACEPARENT")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setenv("OLLAMA_HOST", "127.0.0.1:9")
    monkeypatch.setattr(secrets, "_masks", [])
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def model():
    return acc.testing.ScriptedModel()


@pytest.fixture
def start(model, home):
    """Starts an in-process collective with one role, "clerk"."""
    with ExitStack() as stack:

        def start(*tools, on=model, headless=False, index=None, rebuild_index=False, **role):
            clerk = acc.Role("clerk", tools=tools, **{"memory": False} | role)
            team = acc.testing.start(
                [clerk], on, home=home, headless=headless, index=index, rebuild_index=rebuild_index
            )
            stack.callback(stop_and_replay, team)
            return team

        yield start


@pytest.fixture
def cast(home):
    """Starts an in-process collective of several roles, each with a script of its own."""
    with ExitStack() as stack:

        def start(*roles, **scripts):
            model = Cast(scripts)
            quiet = [role if "memory" in role.model_fields_set else role.but(memory=False) for role in roles]
            team = acc.testing.start([role.but(instructions=f"<{role.name}>") for role in quiet], model, home=home)
            stack.callback(stop_and_replay, team)
            team.scripts = model.scripts
            return team

        yield start


@pytest.fixture
def serve():
    """Puts a gateway before a collective."""
    with ExitStack() as stack:
        yield lambda team, runner=None, **settings: stack.enter_context(gateway(team, runner, **settings))


@pytest.fixture
def server():
    with ChatServer() as server:
        yield server


@pytest.fixture
def spare():
    with ChatServer() as server:
        yield server


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


@pytest.fixture(scope="session")
def sandbox():
    if not landlock_abi():
        missing("This kernel has no Landlock, which the sandbox needs.")


@pytest.fixture(scope="module")
def cluster():
    """One private Ray cluster for the tests of a module."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", "local")
        joined = Cluster.join()
    yield joined
    joined.leave()


@pytest.fixture(scope="session")
def weights():
    try:
        return prepare()
    except ModelError as error:
        missing(str(error))


@pytest.fixture(scope="session")
def embedder():
    try:
        return embedder_files(download=True)
    except ModelError as error:
        missing(str(error))


@pytest.fixture
def remembering(start, embedder):
    """As `start`, for a role with memory."""
    return partial(start, memory=True)


@pytest.fixture(scope="session")
def milvus(tmp_path_factory):
    port, command = free_port(), Path(sys.executable).with_name("milvus-lite")
    words = [command, "server", "--host", "127.0.0.1", "--port", port, "--data-dir", tmp_path_factory.mktemp("milvus")]
    with serving(words, port):
        yield acc.Index("milvus", uri=f"http://127.0.0.1:{port}")


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def world(tmp_path, monkeypatch):
    for name, seconds in {"SILENCE": 0.8, "QUIET": 0.1, "PING_EVERY": 0.05}.items():
        monkeypatch.setattr(f"acc_ray.bridge.contact.{name}", seconds)
    for name in ("ASK_AGAIN", "FIRST_POLL", "LONGEST_PAUSE", "GRACE"):
        monkeypatch.setattr(f"acc_ray.runtime.outbox.{name}", 0.2)
    monkeypatch.setattr("acc_ray.runtime.bridge.REFUSALS_EVERY", 0)
    deliver = local._call_peer

    async def wire(to, envelope):
        world.carried.append((to, envelope))
        if not (world.is_cut or world.lose(to)):
            await deliver(to, envelope)

    monkeypatch.setattr(local, "_call_peer", wire)
    with ExitStack() as stack:
        world = World(tmp_path, stack)
        yield world


@pytest.fixture
def quick_arbiter(monkeypatch):
    for name in ("governor.LOOK_EVERY", "governor.LEARN_EVERY", "librarian.DRIFT_EVERY"):
        monkeypatch.setattr(f"acc_ray.runtime.{name}", 0.02)
