from tests.harness.contraction_suite import *  # noqa: F403
