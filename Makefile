# Each target first installs what it needs and the machine lacks: see integration/bin/setup.

SETUP := integration/bin/setup
TARGET := $(or $(CARGO_TARGET_DIR),target)
LINTERS := $(or $(TEST_PEERS),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/prun-peers)/lint/bin

# Scripts are told by their first line, since most have no extension.
HASH := \#
scripts = $(shell grep -rlIE '^$(HASH)!/.*$(1)' .ci examples integration)
PYTHON_SCRIPTS = $(filter-out %.py,$(call scripts,python))

.PHONY: build run test lint bench

build:
	@$(SETUP) build
	cargo build --release --workspace --lib --bins --examples

run: build
	$(TARGET)/release/prun -n 2 --report-bindings $(TARGET)/release/examples/allreduce

# Many end-to-end tests only wait, so even two cores take four at once.
export RUST_TEST_THREADS ?= 4

# TEST=ssh runs only the tests with that word in their name.
test:
	@$(SETUP) test
	cargo build --workspace --all-features --lib --bins --examples
	cargo test --workspace --all-features --no-fail-fast $(TEST)

lint:
	@$(SETUP) lint
	cargo fmt --all --check
	$(LINTERS)/ruff check . $(PYTHON_SCRIPTS)
	$(LINTERS)/ruff format --check . $(PYTHON_SCRIPTS)
	$(LINTERS)/mypy integration/bench $(PYTHON_SCRIPTS)
	shellcheck --severity=warning $(call scripts,sh\b)
	cargo clippy --workspace --all-targets --all-features -- -D warnings

# SUITE=launch or SUITE=launch.true64 runs only that.
bench: build
	@$(SETUP) bench
	python3 integration/bench --profile $(TARGET)/release $(SUITE)
