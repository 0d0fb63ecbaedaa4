# Each target creates the environment and builds whatever it needs.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
DIST ?= dist
FUZZ_SECONDS ?= 300
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest --numprocesses auto --dist loadfile
NATIVE := $(wildcard native/*/*.cpp native/*/*.h native/*/*.inc)
NATIVE_TESTS := $(wildcard tests/native/*.cpp tests/native/*.h)
KERNELS := $(wildcard hptio/gpu/kernels/*.cu* tests/support/emulator/*.h tests/support/emulator/*.cpp)
WERROR := $(if $(CI),ON,OFF)
PYTHON_TAG = $(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")
WHEEL_TOOLS = $(abspath $(BUILD))/venvs/wheel-$(PYTHON_TAG)

.PHONY: build demo test test-all test-light test-faults test-transformers4 test-vllm \
	test-quantisers test-s3 test-gpu unpack-wheels gpu-wheels test-native test-arm test-windows \
	bench-windows link-macos fuzz lint format bench \
	docs wheel clean

build: $(VENV)/.built

demo: build
	$(BIN)/python examples/demo.py $(MODEL)

test: build $(VENV)/.test
	$(PYTEST) $(ARGS)

# Also downloads real models, builds wheels and writes gigabytes.
test-all: build $(VENV)/.test $(VENV)/.quantisers
	$(PYTEST) -m "" $(ARGS)

# What runs without torch, JAX and the like, in an environment of its own for each PYTHON.
test-light: LIGHT = $(BUILD)/venvs/$(PYTHON_TAG)
test-light:
	$(MAKE) VENV=$(LIGHT) build $(LIGHT)/.light
	$(LIGHT)/bin/python -m pytest -p tests.support.light $(ARGS)

test-faults: build $(VENV)/.test
	HPTIO_FAULT_SCALE=10 $(PYTEST) $(shell grep -lwE 'SCALE|HPTIO_FAULT_SCALE' tests/*/test_*.py) $(ARGS)

# Loading and saving tiny models with the newest transformers 4, in an environment of its own.
test-transformers4: OTHER = $(BUILD)/venvs/transformers4
test-transformers4:
	$(MAKE) VENV=$(OTHER) build $(OTHER)/.transformers4
	$(OTHER)/bin/python -m pytest tests/integrations $(ARGS)

# The plug-in against vLLM's own classes, as far as they run on a CPU. Likewise.
test-vllm: OTHER = $(BUILD)/venvs/vllm
test-vllm:
	$(MAKE) VENV=$(OTHER) build $(OTHER)/.vllm
	$(OTHER)/bin/python -m pip install --quiet --no-deps vllm xgrammar apache-tvm-ffi outlines_core
	$(OTHER)/bin/python -m pytest tests/integrations/test_vllm.py $(ARGS)

# Dequantising, against the libraries that quantise.
test-quantisers: build $(VENV)/.test $(VENV)/.quantisers
	$(PYTEST) -m "" tests/quantised $(ARGS)

# The storage conformance suite against a real S3 server on loopback. WEED is SeaweedFS's program.
test-s3: WEED ?= weed
test-s3: build $(VENV)/.test
	HPTIO_TEST_WEED=$(WEED) $(BIN)/python -m pytest -m "" tests/storage/test_remote.py $(ARGS)

# With WHEELS, a folder from `make gpu-wheels`, it runs on PYTHON's own torch and NumPy, and needs no
# network, compiler or pip. Without a GPU it fails, where the tests alone would be skipped.
test-gpu: IN_PLACE = $(if $(WHEELS),cd $(BUILD)/gpu && $(PYTHON),$(BIN)/python)
test-gpu: TESTS = $(IN_PLACE) -m pytest -p tests.support.light -m "gpu and not network" tests/gpu
test-gpu: $(if $(WHEELS),unpack-wheels,build $(VENV)/.test)
	$(TESTS) --collect-only -qq
	$(IN_PLACE) -c "import torch; torch.cuda.init()"
	$(TESTS) --numprocesses auto --maxprocesses 8 $(ARGS)
	$(IN_PLACE) -m benchmarks.gpu

# The checkout's own package has no compiled core, so the tests run from a copy beside the wheel's.
unpack-wheels:
	rm -rf $(BUILD)/gpu
	for wheel in $(WHEELS)/*.whl; do $(PYTHON) -m zipfile --extract $$wheel $(BUILD)/gpu || exit; done
	cp -r benchmarks fixtures tests pyproject.toml $(BUILD)/gpu

# hptio and all that `test-gpu` needs beside torch and NumPy, for PYTHON's version and platform.
gpu-wheels: WHEELS ?= $(DIST)/gpu
gpu-wheels:
	rm -f $(WHEELS)/hptio-*
	$(MAKE) wheel DIST=$(WHEELS)
	$(WHEEL_TOOLS)/bin/python -m pip download --quiet --only-binary :all: --dest $(WHEELS) \
		$(WHEELS)/hptio-*.whl --requirement requirements/gpu.txt
	rm $(WHEELS)/numpy-*.whl $(WHEELS)/hptio-*.tar.gz

test-native: $(BUILD)/sanitised/against_portable
	$<

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: $(BUILD)/arm/against_portable
	qemu-aarch64 $<

# A Windows wheel, and the tests under Wine. RUN gives that Python other arguments than pytest's.
test-windows: RUN ?= -m pytest --numprocesses auto --dist loadfile $(ARGS)
test-windows: build
	PYTHON=$(PYTHON) LINUX_PYTHON=$(abspath $(BIN))/python tests/cross/run $(BUILD) windows $(RUN)

# torch's allocator there keeps freed pages, unless it is told to give them back at once.
bench-windows:
	MIMALLOC_PURGE_DELAY=0 $(MAKE) test-windows RUN="-m benchmarks.windows"
	$(MAKE) test-windows RUN="-m benchmarks.windows"

link-macos:
	PYTHON=$(PYTHON) tests/cross/run $(BUILD) macos

# Needs clang and its libFuzzer. The corpus is kept, so that each run goes on from the last.
fuzz: $(BUILD)/fuzz/fuzz_codec $(BUILD)/fuzz/write_seeds
	$(BUILD)/fuzz/write_seeds $(BUILD)/fuzz/corpus
	$< $(BUILD)/fuzz/corpus -max_total_time=$(FUZZ_SECONDS) -timeout=60 -entropic_scale_per_exec_time=1 \
		-artifact_prefix=$(BUILD)/fuzz/ $(ARGS)

lint: build $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy hptio
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(NATIVE_TESTS) $(KERNELS)

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(NATIVE) $(NATIVE_TESTS) $(KERNELS)

bench: build $(VENV)/.test $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# Fails on a broken link or anchor.
docs: build $(VENV)/.docs
	$(BIN)/mkdocs build --site-dir $(BUILD)/site

# The wheel is built from the sdist, so what the sdist lacks fails here. For Linux.
wheel:
	$(MAKE) VENV=$(WHEEL_TOOLS) $(WHEEL_TOOLS)/.wheel
	rm -rf $(WHEEL_TOOLS)/dist
	$(WHEEL_TOOLS)/bin/python -m build --outdir $(WHEEL_TOOLS)/dist
	PATH="$(WHEEL_TOOLS)/bin:$$PATH" auditwheel repair --wheel-dir $(DIST) $(WHEEL_TOOLS)/dist/*.whl
	cp $(WHEEL_TOOLS)/dist/*.tar.gz $(DIST)

clean:
	rm -rf $(VENV) $(BUILD) dist

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) scikit-build-core nanobind cmake ninja
	touch $@

$(VENV)/.built: $(VENV)/.created pyproject.toml CMakeLists.txt $(NATIVE)
	$(INSTALL) --no-build-isolation --editable ".[hub]" --config-settings build-dir=$(BUILD)/$(notdir $(VENV)) \
		--config-settings cmake.define.HPTIO_WERROR=$(WERROR)
	touch $@

$(VENV)/.%: requirements/%.txt $(VENV)/.created
	$(INSTALL) --requirement $<
	touch $@

$(VENV)/.test: requirements/light.txt

# The native tests are built without Python, in a folder for each compiler.
CODEC := $(patsubst %.cpp,%.o,$(wildcard $(addprefix native/,$(addsuffix /*.cpp,codec kernels pipeline platform))))
ELEMENTWISE := $(patsubst %.cpp,%.o,$(wildcard native/elementwise/*.cpp))
FLAGS := -std=c++20 -Wall -Wextra -Werror -ffp-contract=off -pthread -Inative
SANITISE := -O1 -g1 -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
# Tracing every comparison in the kernels would take most of the time.
COVERAGE := -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp

define native_tests
$(BUILD)/$1/%.o: %.cpp $(filter-out %.cpp,$(NATIVE) $(NATIVE_TESTS))
	@mkdir -p $$(@D)
	$2 $$(FLAGS) -c -o $$@ $$<
$(BUILD)/$1/against_portable: $(addprefix $(BUILD)/$1/,$(ELEMENTWISE))
$(addprefix $(BUILD)/$1/,$3): $(BUILD)/$1/%: $(addprefix $(BUILD)/$1/,tests/native/%.o $(CODEC))
	$2 $$(LINK_FLAGS) -pthread -o $$@ $$^
endef
$(eval $(call native_tests,sanitised,g++ $(SANITISE),against_portable))
$(eval $(call native_tests,arm,aarch64-linux-gnu-g++ -O2 -static,against_portable))
$(eval $(call native_tests,fuzz,clang++ $(SANITISE) $(COVERAGE),fuzz_codec write_seeds))
$(BUILD)/fuzz/fuzz_codec: LINK_FLAGS = -fsanitize=fuzzer
# Optimising their many instances with a sanitiser would take minutes.
$(BUILD)/sanitised/native/elementwise/%.o: FLAGS += -O0
