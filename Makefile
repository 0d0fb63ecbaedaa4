# Each target creates the environment and builds whatever it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
NATIVE := $(wildcard native/*/*.cpp native/*/*.h native/*/*.inc)
NATIVE_TESTS := $(wildcard tests/native/*.cpp)
WERROR := $(if $(CI),ON,OFF)

.PHONY: build demo test test-all test-arm lint format bench clean

build: $(VENV)/.built

demo: build
	$(BIN)/python examples/demo.py $(MODEL)

test: build $(VENV)/.test
	$(BIN)/python -m pytest $(ARGS)

# Also downloads real models, builds wheels and writes gigabytes.
test-all: build $(VENV)/.test
	$(BIN)/python -m pytest -m "" $(ARGS)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm:
	mkdir -p build
	aarch64-linux-gnu-g++ -std=c++20 -O2 -Wall -Wextra -Werror -ffp-contract=off -static -Inative -o build/test-arm \
		$(NATIVE_TESTS) $(wildcard native/codec/*.cpp native/kernels/*.cpp native/elementwise/*.cpp)
	qemu-aarch64 build/test-arm

lint: build $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy hptio
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(NATIVE_TESTS)

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(NATIVE) $(NATIVE_TESTS)

bench: build $(VENV)/.test $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build dist

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) scikit-build-core nanobind cmake ninja
	touch $@

$(VENV)/.built: $(VENV)/.created pyproject.toml CMakeLists.txt $(NATIVE)
	$(INSTALL) --no-build-isolation --editable ".[hub]" --config-settings build-dir=build/$(notdir $(VENV)) \
		--config-settings cmake.define.HPTIO_WERROR=$(WERROR)
	touch $@

$(VENV)/.%: requirements/%.txt $(VENV)/.created
	$(INSTALL) --requirement $<
	touch $@
