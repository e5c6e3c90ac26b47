from tests.harness.flex_suite import *  # noqa: F403
