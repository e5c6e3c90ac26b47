from tests.harness.ordered_suite import *  # noqa: F403
