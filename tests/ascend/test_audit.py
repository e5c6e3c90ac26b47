"""A sample of `make test-audit`."""

import pytest

from tests.harness.ascend import audit


@pytest.mark.every_chip
@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_real_results_are_as_traced(name, events, monkeypatch):
    audit.audit_architecture(name, differences := {})
    assert not audit.unaccounted(differences)
    monkeypatch.setattr(audit, "ACCOUNTED_FOR", {})
    assert audit.unaccounted(differences), "its dropout or its pooling is known to differ"
