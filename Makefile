# Each target first installs what it needs and the machine lacks: see integration/bin/setup.

MAKEFLAGS += --no-print-directory

SETUP := integration/bin/setup
TARGET := $(or $(CARGO_TARGET_DIR),target)
PEERS := $(or $(TEST_PEERS),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/prun-peers)
LINTERS := $(PEERS)/lint/bin

PREFIX ?= /usr/local
# FROM=target/debug installs or packages the files that are there, and builds nothing.
BUILT := $(or $(FROM),$(TARGET)/release)
NOTICES := $(BUILT)/THIRD-PARTY-NOTICES
# Under sudo, cargo is often missing, and would leave root's files in the checkout.
BUILD_FIRST := $(if $(FROM),$(NOTICES),$(if $(SUDO_USER),,build))

# Scripts are told by their first line, since most have no extension.
HASH := \#
scripts = $(shell grep -rlIE '^$(HASH)!/.*$(1)' .ci examples integration packaging)
PYTHON_SCRIPTS = $(filter-out %.py,$(call scripts,python))

# The crates whose manifests say `publish = false`.
UNPUBLISHED = $(shell git grep -l '^publish = false' '*Cargo.toml' | xargs grep -hm 1 '^name = ' | cut -d '"' -f 2)

.PHONY: build run install uninstall deb dist wheel plugin test test-platforms compile-tests lint bench soak soak-launches cross-check release-check

build:
	@$(SETUP) build
	cargo build --release --workspace --lib --bins --examples
	@$(MAKE) -s $(NOTICES)

$(NOTICES): Cargo.lock packaging/notices
	packaging/notices >$@.$$$$ && mv $@.$$$$ $@

run: build
	$(TARGET)/release/prun -n 2 --report-bindings $(TARGET)/release/examples/allreduce

# zsh and dash leave the ~ of PREFIX=~/prun to the command.
export DESTINATION := $(DESTDIR)$(if $(filter ~ ~/%,$(PREFIX)),$(PREFIX:~%=$(HOME)%),$(PREFIX))

install: $(BUILD_FIRST)
	@packaging/install $(BUILT) "$$DESTINATION"

uninstall:
	@packaging/install --remove "$$DESTINATION"

# The set-up of these targets installs Slurm's headers, and so comes before the build.
deb:
	@$(SETUP) deb
	@$(if $(BUILD_FIRST),$(MAKE) $(BUILD_FIRST))
	@packaging/debian/build $(BUILT) $(or $(TO),$(TARGET)/debian)

# The archives that need no compiler. ARCH=x86_64 makes only that one.
ARCH = x86_64 aarch64
dist:
	@$(SETUP) dist
	@packaging/dist $(TARGET)/dist $(ARCH)

# The wheel that needs no compiler, for this architecture unless ARCH is given.
wheel: $(if $(FROM),$(NOTICES))
	@$(SETUP) $(if $(FROM),maturin,wheel)
	@PATH="$$PATH:$(PEERS)/maturin/bin" python3 packaging/wheels.py $(or $(TO),$(TARGET)/dist) \
	    $(if $(FROM),--from $(FROM),$(if $(filter-out file,$(origin ARCH)),$(ARCH)))

# The srun plugin alone, for the headers in SLURM_INCLUDE_DIR or else the system's. It needs no hwloc.
plugin:
	SLURM_HEADERS_REQUIRED=1 cargo build --release --locked -p prun-spank
	@echo "the plugin is $(TARGET)/release/libprun_spank.so"

# Many end-to-end tests only wait, so even two cores take four at once.
export RUST_TEST_THREADS ?= 4

# Builds the srun plugin for the Slurm of another Debian release, if that is installed.
plugin_for = ! root=$$(integration/bin/debian-root $(1) path) || SLURM_INCLUDE_DIR=$$root/usr/include \
    cargo build -p prun-spank --target-dir $(TARGET)/debug/debian-$(1)

# TEST=ssh runs only the tests with that word in their name.
test:
	@$(SETUP) test
	@$(MAKE) compile-tests
	@# Apart from the workspace: pmix-sys needs libpmix's headers and libclang. Without it, its test is skipped.
	-! pkg-config --exists pmix || PMIX_LIB_DIR=$$(pkg-config --variable=libdir pmix) \
	    PMIX_INCLUDE_DIR=$$(pkg-config --variable=includedir pmix) \
	    cargo build --locked --manifest-path examples/pmix-client/Cargo.toml --target-dir $(TARGET)
	$(call plugin_for,trixie)
	cargo test --workspace --all-features --no-fail-fast $(TEST)

# Other releases of Slurm, libpmix and Debian, and emulated machines: too slow for CI. See docs/platforms.md.
test-platforms:
	@$(SETUP) platforms
	@$(MAKE) compile-tests
	$(call plugin_for,trixie)
	$(call plugin_for,sid)
	cargo test --workspace --all-features --test e2e -- --ignored --test-threads 1 $(or $(TEST),platforms)

compile-tests:
	cargo build --workspace --all-features --lib --bins --examples --tests

lint:
	@$(SETUP) lint
	cargo fmt --all --check
	cargo fmt --check --manifest-path examples/pmix-client/Cargo.toml
	$(LINTERS)/ruff check . $(PYTHON_SCRIPTS)
	$(LINTERS)/ruff format --check . $(PYTHON_SCRIPTS)
	$(LINTERS)/mypy integration/bench python/prun packaging/wheels.py examples/sweep.py \
	    integration/programs/python/annotations.py $(PYTHON_SCRIPTS)
	shellcheck --severity=warning $(call scripts,sh\b)
	.ci/check-layers coll/src launcher/src pmix-server/src binding/src transport/src python/src
	packaging/notices >/dev/null
	cargo clippy --workspace --all-targets --all-features -- -D warnings
	cargo build -p prun-python
	PYTHONPATH=$$(integration/bin/python-path $(TARGET)/debug) $(LINTERS)/stubtest prun._native

# SUITE=launch or SUITE=launch.true64 runs only that.
bench:
	@$(SETUP) bench
	@$(MAKE) build
	python3 integration/bench --profile $(TARGET)/release $(SUITE)

# SOAK="--seconds 60 --seed 7" is passed on; see integration/bin/soak --help.
soak:
	@$(SETUP) bench
	@$(if $(FROM),,$(MAKE) build)
	integration/bin/soak $(SOAK) $(BUILT)/prun

# SOAK="--launches 1000" is passed on; see integration/bin/soak-launches --help.
soak-launches:
	@$(SETUP) bench
	@$(if $(FROM),,$(MAKE) build)
	integration/bin/soak-launches $(SOAK) $(BUILT)/prun

# With the oldest supported Rust from conda-forge, unless rustup has the target.
cross-check:
	@$(SETUP) cross
	PATH="$(PEERS)/rust/bin:$$PATH" PKG_CONFIG_ALLOW_CROSS=1 cargo check --workspace --all-targets \
	    --target aarch64-unknown-linux-gnu --target-dir $(TARGET)/aarch64

# What needs whole fresh builds, and so is too slow for CI. It works on the last commit.
release-check: cross-check
	cargo package --workspace $(addprefix --exclude ,$(UNPUBLISHED))
	$(MAKE) test TEST="--test e2e install:: -- --ignored"
