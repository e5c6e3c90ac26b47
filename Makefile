# docs/development.md describes the targets.

# Other versions want an environment of their own: make test PYTHON=python3.13 TORCH=2.14.1 VENV=.envs/new
PYTHON ?= python3
VENV := .venv
export HATCH_PYTHON := $(PYTHON)
export HATCH_DATA_DIR := $(CURDIR)/.envs
HATCH := .tools/bin/hatch
ACTIONLINT := $(or $(shell command -v actionlint),.envs/actionlint/bin/actionlint)
RUN := HATCH_ENV_TYPE_VIRTUAL_PATH=$(VENV) $(HATCH) run

.PHONY: demo bench dist lint lint-workflows native
.PHONY: test test-slow test-tools test-programs test-ascend test-builds test-together test-alone test-dist
.PHONY: test-models test-torchao test-recipes test-audit test-sanitizers test-loops

# `make demo MODEL=distilbert/distilgpt2` uses a pretrained model.
demo: native
	$(RUN) python examples/demo.py --model "$$MODEL"

# `make bench ONLY="peers cold"` measures those parts alone.
bench: $(HATCH)
	$(HATCH) run bench:report $(if $(ONLY),--only $(ONLY))

dist: $(HATCH)
	rm -rf dist
	$(HATCH) run dist:all

test: lint native
	$(RUN) test

test-slow: native
	$(RUN) test-slow

# Needs Chromium, its driver and node.
test-tools: native
	$(RUN) test-tools

# `make test-programs PERCENT=2` runs that share of them.
PERCENT ?= 100
test-programs: native
	$(RUN) python -m tests.harness.fuzz --count $$((50 * $(PERCENT)))
	$(RUN) python -m tests.harness.fuzz --kind unfused --only dvm --count $$((5 * $(PERCENT)))
	$(RUN) python -m tests.harness.fuzz --kind unfused --only vm --count $$((5 * $(PERCENT))) --seed 100000
	$(RUN) python -m tests.harness.fuzz --kind resized --only fuse --count $$((10 * $(PERCENT)))
	$(RUN) python -m tests.harness.fuzz --kind contractions --count $$((20 * $(PERCENT)))
	$(RUN) python -m tests.harness.fuzz --kind quantized --count $$((10 * $(PERCENT)))

test-models: native
	$(RUN) python -m tests.harness.sweep

# On a simulated runtime. `make test-ascend DEVICE=npu` runs the same tests on a real card.
# `make test-ascend TORCH=2.14.0` takes that release of both torch and torch_npu.
DEVICE ?= simulated
test-ascend: $(HATCH)
	HATCH_ENV_TYPE_VIRTUAL_PATH=.envs/ascend$(TORCH) $(HATCH) run ascend:test --device $(DEVICE)

test-audit: $(HATCH)
	HATCH_ENV_TYPE_VIRTUAL_PATH=.envs/ascend$(TORCH) $(HATCH) run ascend:test --chip A2 --chip A5 --script tests.harness.ascend.audit

# Needs a Linux in /boot, and Debian's g++-aarch64-linux-gnu, clang-14, qemu-user, bochs, bochs-term, bochsbios, vgabios,
# isolinux, syslinux-common, genisoimage and cpio.
test-builds: native
	$(RUN) test-builds

# The part of test-builds that needs only the C++ compiler. `ONLY=widest` leaves out the narrower instruction sets.
test-sanitizers: native
	$(RUN) test-builds -k 'sanitizers$(if $(ONLY), and $(ONLY))'

# Needs Debian's g++-aarch64-linux-gnu and llvm-19.
test-loops:
	$(PYTHON) packages/dvm-fusion/tools/inner_loops.py

test-torchao: native
	$(RUN) pip install --quiet --no-deps --upgrade --target .envs/torchao torchao==0.18.0
	PYTHONPATH=$(CURDIR)/.envs/torchao $(RUN) pytest tests/quantized

# Downloads a few small pretrained models, and another release of torch.
test-recipes: $(HATCH)
	$(HATCH) run recipes:test

test-together: native
	$(RUN) test-together

# `PACKAGE=mstx-patch` tests only that one, and `ONLY` picks tests as pytest's -k does.
# The environments hold copies of the packages, so they are made anew.
ALONE := alone$(if $(PACKAGE),.$(PACKAGE))
test-alone: $(HATCH)
	$(HATCH) env remove $(ALONE)
	$(HATCH) run $(ALONE):test $(if $(ONLY),-k '$(ONLY)')

test-dist: dist native
	$(RUN) test-dist

lint: $(HATCH)
	$(RUN) lint
	$(RUN) types

lint-workflows: $(ACTIONLINT)
	$(ACTIONLINT)

native: $(HATCH)
	@test -d $(VENV) || echo "Setting up $(VENV): installing PyTorch and the test tools, and compiling the C++ core." \
		"This takes about 3 minutes on two cores, plus the downloads, and happens once."
	$(RUN) native

$(HATCH):
	@echo "Installing hatch into .tools, which takes about half a minute."
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet hatch==1.18.2

.envs/actionlint/bin/actionlint:
	micromamba create --quiet --yes --prefix $(CURDIR)/.envs/actionlint --channel conda-forge actionlint
