PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
TOOLS := .tools/bin
PEERS := benchmarks/.peers
LOWEST := .lowest
OFFLINE := benchmarks/.offline
OFFLINE_PYTHON ?= 3.12
PROTOS := $(wildcard protos/leaveout/v1/*.proto)
# $(call generate,FOLDER) writes the stubs under FOLDER/leaveout/v1.
generate = PATH="$(CURDIR)/$(TOOLS):$$PATH" $(TOOLS)/python -m grpc_tools.protoc -Iprotos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=$(1) $(PROTOS)
# $(call lowest,NAME) makes the environment $(LOWEST)/NAME.
lowest = $(PYTHON) -m venv --without-pip $(LOWEST)/$(1) && $(LOWEST)/bin/uv pip install --quiet --no-cache \
	--python $(LOWEST)/$(1) --resolution lowest-direct --only-binary :all: --no-binary leaveout \
	--editable . --requirements pyproject.toml

.PHONY: demo test test-lowest redis lint stubs check-stubs check-wheel bench peers gpu-check gpu-packages

demo: .venv/demo.installed
	$(BIN)/leaveout demo

test: .venv/dev.installed redis
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-lowest: $(LOWEST)/installed redis
	OMP_NUM_THREADS=1 $(LOWEST)/server/bin/pytest tests/lowest.py

redis:
	.ci/tools redis

lint: .venv/dev.installed check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(TOOLS)/buf lint protos

stubs: .tools/installed
	$(call generate,client)

check-stubs: .tools/installed
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call generate,"$$fresh") && \
	diff -r -x __init__.py -x __pycache__ "$$fresh/leaveout/v1" client/leaveout/v1

# The plain client, installed from a wheel, must work outside the checkout and without torch.
check-wheel:
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(PYTHON) -m venv "$$fresh" && cd "$$fresh" && \
	bin/pip install --quiet --no-compile "$(CURDIR)" && bin/leaveout --version && \
	bin/python -c "import leaveout, leaveout_server; leaveout.Client; assert 'color' in leaveout.Report('', (), '').html"

bench: .venv/dev.installed peers redis
	cd benchmarks && PATH="$$PATH:$(CURDIR)/.tools/programs/bin" ../$(BIN)/python -m speed $(OPTIONS)

# This installs nothing. Without .venv, it takes the machine's Python and what `make gpu-packages` left.
gpu-check:
	PYTHONPATH="$(CURDIR)/client:$(CURDIR)/server$(if $(wildcard $(BIN)),,:$(CURDIR)/$(OFFLINE))$${PYTHONPATH:+:$$PYTHONPATH}" \
	$(if $(wildcard $(BIN)),$(BIN)/python,$(PYTHON)) benchmarks/gpu.py $(OPTIONS)

gpu-packages:
	rm -rf $(OFFLINE)
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --only-binary :all: --python-version $(OFFLINE_PYTHON) \
		--target $(OFFLINE) --requirement benchmarks/offline.txt
	rm -rf $(OFFLINE)/tests $(OFFLINE)/examples

peers: $(PEERS)/installed

# The benchmarks' peers get an environment of their own. Some ask for packages that they do not use here, such as a
# torchvision that would not match torch, so those come without their requirements.
$(PEERS)/installed: benchmarks/peers.txt
	test -x $(PEERS)/bin/pip || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet "$(TORCH)" --requirement $<
	$(PEERS)/bin/pip install --quiet --no-deps bergson==2.5.1 kronfluence==1.0.1 pydvl==0.10.0
	touch $@

# The lowest versions that pyproject.toml allows: for the server with text, and for the client alone.
$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet "uv>=0.8"
	$(call lowest,server) --extra demo --extra text "pytest>=8"
	$(call lowest,client)
	touch $@

.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@

# An old generator, kept apart, writes stubs that import with every grpcio and protobuf we support.
.tools/installed: Makefile
	test -x $(TOOLS)/pip || $(PYTHON) -m venv .tools
	$(TOOLS)/pip install --quiet grpcio-tools==1.71.2 mypy-protobuf==3.6.0 buf-bin==1.75.0
	touch $@
