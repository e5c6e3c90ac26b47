PYTHON ?= python3
HATCH := .tools/bin/hatch

.PHONY: test test-slow lint

test: lint
	$(HATCH) run test

test-slow: $(HATCH)
	$(HATCH) run test-slow

lint: $(HATCH)
	$(HATCH) run lint
	$(HATCH) run types

$(HATCH):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet hatch==1.18.2
