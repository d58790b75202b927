import pytest

from tests.e2e.harness import SPEED, Stage


@pytest.fixture
def stage(start_network, tmp_path):
    built = Stage(start_network(SPEED), tmp_path)
    yield built
    built.close()
    print(*built.last_words(), sep="\n")  # shown only if the test failed
