PYTHON ?= python3
HATCH := .tools/bin/hatch
export HATCH_DATA_DIR := $(CURDIR)/.envs

.PHONY: demo test test-slow test-alone lint native

# `make demo MODEL=distilbert/distilgpt2` uses a pretrained model.
demo: native
	$(HATCH) run python examples/demo.py --model "$$MODEL"

test: lint native
	$(HATCH) run test

test-slow: native
	$(HATCH) run test-slow

# The environments hold copies of the packages, so they are made anew.
test-alone: $(HATCH)
	$(HATCH) env remove alone
	$(HATCH) run alone:test

lint: $(HATCH)
	$(HATCH) run lint
	$(HATCH) run types

native: $(HATCH)
	$(HATCH) run native

$(HATCH):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet hatch==1.18.2
