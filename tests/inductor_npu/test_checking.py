from tests.harness.checking_suite import *  # noqa: F403
