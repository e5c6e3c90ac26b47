from tests.harness.saving_suite import *  # noqa: F403
