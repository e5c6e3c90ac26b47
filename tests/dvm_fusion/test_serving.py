from tests.harness.serving_suite import *  # noqa: F403
