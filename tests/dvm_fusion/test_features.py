from tests.harness.feature_suite import *  # noqa: F403
