PYTHON ?= python3
HATCH := .tools/bin/hatch
export HATCH_DATA_DIR := $(CURDIR)/.envs

.PHONY: demo test test-slow test-ascend test-builds test-alone lint native

# `make demo MODEL=distilbert/distilgpt2` uses a pretrained model.
demo: native
	$(HATCH) run python examples/demo.py --model "$$MODEL"

test: lint native
	$(HATCH) run test

test-slow: native
	$(HATCH) run test-slow

# On a simulated runtime. `make test-ascend DEVICE=npu` runs the same tests on a real card.
DEVICE ?= simulated
test-ascend: native
	$(HATCH) run ascend:test --device $(DEVICE)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-builds: native
	$(HATCH) run test-builds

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
