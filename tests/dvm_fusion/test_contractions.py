from tests.harness.backward_suite import *  # noqa: F403
from tests.harness.contraction_suite import *  # noqa: F403
from tests.harness.freezing_suite import *  # noqa: F403
