from tests.harness.random_suite import *  # noqa: F403
