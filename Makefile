PYTHON ?= python3
BIN := .venv/bin
PARALLEL := --numprocesses 4 --dist loadfile --no-loadscope-reorder # tests mostly wait for other processes
export PATH := $(PATH):$(CURDIR)/.tools/ollama/bin:$(CURDIR)/.tools/llama-server/bin:$(CURDIR)/.tools/cosign/bin
export PATH := $(PATH):$(CURDIR)/.tools/kustomize/bin:$(CURDIR)/.tools/promtool/bin:$(CURDIR)/.tools/docker-compose/bin
export PATH := $(CURDIR)/.tools/opa/bin:$(PATH)

.PHONY: demo test test-postgres lint docs soak policy peers bench constraints

demo: .venv/installed
	$(BIN)/acc demo

test: .venv/installed
	$(BIN)/pytest -q $(PARALLEL)

test-postgres: .venv/installed
	$(BIN)/pytest -q $(PARALLEL) --postgres

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/generate.py

soak: .venv/installed
	$(BIN)/python benchmarks/soak.py

policy:
	policies/build.sh

bench: .venv/installed peers
	$(BIN)/python benchmarks/throughput.py
	$(BIN)/python benchmarks/memory_throughput.py
	$(BIN)/python benchmarks/gateway.py
	$(BIN)/python benchmarks/console.py
	$(BIN)/python benchmarks/database.py
	$(BIN)/python benchmarks/tracing.py
	$(BIN)/python benchmarks/audit.py
	$(BIN)/python benchmarks/tuner.py
	$(BIN)/python benchmarks/plans.py
	$(BIN)/python benchmarks/density.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/sizes.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/edge_footprint.py
	$(BIN)/python benchmarks/tools.py
	$(BIN)/python benchmarks/failover.py
	$(BIN)/python benchmarks/small_models.py
	$(BIN)/python benchmarks/chaos.py
	$(BIN)/python benchmarks/bridge.py
	$(BIN)/python benchmarks/partition.py

peers: .peers/installed

constraints: .venv/installed
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "acc-ray needs Python 3.11+: set PYTHON.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q acc_ray # as pip does for a package that is not editable
	touch $@

.peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .peers/main
	.peers/main/bin/pip install --quiet --requirement benchmarks/peers.txt
	$(PYTHON) -m venv .peers/crewai
	.peers/crewai/bin/pip install --quiet crewai==1.15.44 uvloop==0.24.0
	touch $@
