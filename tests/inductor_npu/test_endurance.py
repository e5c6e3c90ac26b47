from tests.harness.endurance_suite import *  # noqa: F403
