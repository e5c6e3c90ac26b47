import pytest


@pytest.fixture
def path(tmp_path, our_contractions):
    return tmp_path / "model.dvm"
