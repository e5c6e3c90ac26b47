import os

import pytest

# Test workers share the cores, and an OpenMP thread that spins while it waits starves the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

pytest.register_assert_rewrite("tests.harness")
