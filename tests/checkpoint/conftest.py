import pytest

from tests.support.resuming import runner


@pytest.fixture
def run():
    return runner()
