PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most installed modules are never imported. Python compiles and caches the others on first use.
INSTALL := $(BIN)/pip install --quiet --no-compile -c constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test docs test-torch test-ecosystem bench gpu

# `make train TEXT=book.txt` trains on that file. The name reaches the command as text alone.
train: export DEMO_TEXT := $(value TEXT)
unexport TEXT
train: $(VENV)/.installed
	$(BIN)/lightning-sharded fit --config configs/demo.yaml $${DEMO_TEXT:+"--data.path=$$DEMO_TEXT"} $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.simulated.build
	$(BIN)/pytest -n 2 $(ARGS)

# The site, in site/. A broken link or anchor, or a page that is not in the nav, is an error.
docs: $(VENV)/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# The tests of private names, and `check`, on other releases of torch. Each is 6 GB while it runs.
TORCH ?= 2.11 2.12 2.14 2.15 2.16
test-torch: $(VENV)/.installed-dev
	$(BIN)/python -m tests.other_torch $(TORCH)

# Other libraries' tutorial models, in an environment of their own. See docs/guide/ecosystem.md.
ECOSYSTEM := .venv-ecosystem
test-ecosystem:
	$(PYTHON) -m venv $(ECOSYSTEM)
	$(ECOSYSTEM)/bin/pip install --quiet --no-compile -e ".[deepspeed]" -r tests/ecosystem/requirements.txt
	$(ECOSYSTEM)/bin/pip install --quiet --no-deps litgpt==0.5.13
	$(ECOSYSTEM)/bin/python -m tests.ecosystem $(ARGS)

bench: $(VENV)/.installed
	$(INSTALL) -e ".[bench]"
	$(BIN)/python -m benchmarks.training $(ARGS)

# With the Python that has the machine's own torch, since it may have no network.
gpu:
	$(PYTHON) -m tests.gpu $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	$(INSTALL) -e ".[deepspeed,transformers]"
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -e ".[dev]"
# The tests need none of LitData's images, and its torchvision would not suit every build of torch.
	$(INSTALL) --no-deps litdata obstore tifffile
	touch $@
