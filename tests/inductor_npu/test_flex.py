import pytest

from tests.harness.flex_suite import *  # noqa: F403

pytestmark = [pytestmark, pytest.mark.slow]  # noqa: F405
