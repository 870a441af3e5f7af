SCRIPTS := crates/lab/scripts
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
# Every command builds the whole workspace, so that all share one set of compiled dependencies.
WORKSPACE := --workspace --locked

.PHONY: help check test e2e setup generate demo demo-down bench
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 12

check: ## Format, clippy, unit tests and generated files; needs only Rust
	cargo fmt --all --check
	cargo clippy $(WORKSPACE) --all-targets -- -D warnings
	cargo test $(WORKSPACE) --lib --bins
	cargo build $(WORKSPACE)
	$(TARGET)/debug/banlieue crdgen --check

test: setup check e2e ## Everything, after installing what it needs
	shellcheck -x -P SCRIPTDIR .ci/run $(SCRIPTS)/*.sh $(SCRIPTS)/guest/*.sh

e2e: setup ## The end-to-end tests; ONLY=word picks some
	cargo test $(WORKSPACE) --test e2e --config 'target."cfg(unix)".runner="$(SCRIPTS)/isolate.sh"' -- --test-threads=4 $(ONLY)

setup: ## Install the lab's programs and build its guest images
	@$(SCRIPTS)/setup.sh

generate: ## Write the generated files
	cargo build $(WORKSPACE)
	$(TARGET)/debug/banlieue crdgen

demo: setup ## Boot a Debian guest in a lab, and leave it up
	cargo build $(WORKSPACE)
	@$(SCRIPTS)/demo.sh up $(TARGET)/debug

demo-down: ## Remove the demo
	@$(SCRIPTS)/demo.sh down

bench: setup ## Time apply to Ready beside virsh
	cargo build $(WORKSPACE) --release
	@BANLIEUE_LAB_NAME=bench $(SCRIPTS)/isolate.sh $(TARGET)/release/banlieue-lab bench $(TARGET)/release/banlieue
