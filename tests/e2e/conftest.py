import pytest

from tests.e2e.harness import REPO, SPEED, Testbed
from tests.standins.hub import TOKEN, Hub


@pytest.fixture
def testbed(start_network, tmp_path):
    built = Testbed(start_network(SPEED), tmp_path)
    yield built
    built.close()
    print(*built.last_words(), sep="\n")  # shown only if the test failed


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Hub() as server:
        server.commit(REPO, {})
        yield server.use(monkeypatch, tmp_path / "hub")
