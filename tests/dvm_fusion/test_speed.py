from tests.harness.speed_suite import *  # noqa: F403
