GO ?= go
GOLANGCI_LINT ?= golangci-lint
GORELEASER ?= goreleaser

# This is empty unless cgo works here. Without it, the tests run without the race detector and no archive has NVML.
CGO := $(shell [ "$$($(GO) env CGO_ENABLED)" = 1 ] && command -v "$$($(GO) env CC)")

.PHONY: run test browser-test screenshot lint dist install-test gpu-test bench bench-memory bench-snapshots bench-collectives contrib-test contrib-lint contrib-pin

# Replay a real PyTorch workload: on a GPU if there is one, and in host memory if not.
run:
	$(GO) run ./cmd/segalloc replay --passes 3

# The tests that need only Go.
test:
	$(GO) test $(if $(CGO),-race) ./...

# The viewer's page, in the Chromium or Chrome that is on PATH, or that SEGALLOC_CHROMIUM names.
browser-test:
	$(GO) test -C e2e -count 1 ./viewer

# Rewrite docs/images/oom.png. It needs the same browser.
screenshot:
	$(GO) test -C e2e -count 1 -run Screenshot ./viewer -screenshot

lint:
	$(GO) vet -tags gpu ./...
	$(GOLANGCI_LINT) run
	cd e2e && $(GOLANGCI_LINT) run

# The adapters. Each has a Makefile of its own, which says what it needs.
contrib-test contrib-lint: contrib-%:
	for dir in $(dir $(wildcard contrib/*/Makefile)); do $(MAKE) -C $$dir $* || exit; done

# Make each adapter require the root module at the current commit. Outside this repository its
# replace directive counts for nothing, so that commit must be published, and never rebased.
contrib-pin:
	version=$$(git describe --tags --exact-match --match 'v[0-9]*' 2>/dev/null || \
		TZ=UTC git log -1 --no-show-signature --abbrev=12 --date=format-local:%Y%m%d%H%M%S --format=v0.0.0-%cd-%h) && \
	for mod in $(wildcard contrib/*/go.mod); do \
		$(GO) mod edit -require=$$($(GO) list -m)@$$version $$mod && echo "$$mod requires $$version" || exit; \
	done

# Archives of the command for each platform, and their checksums, in dist/. It needs GoReleaser 2 and git.
# Only the archive for this machine has NVML, if it runs Linux and has a C compiler. CGO_ENABLED=0 leaves it out.
# The archives are named by the version that Go records in the command, so no tag or remote is needed.
dist:
	rm -rf build/completions dist/segalloc-*.tar.gz dist/SHA256SUMS
	mkdir -p build/completions dist
	$(GO) build -trimpath -buildvcs=auto -o build/segalloc ./cmd/segalloc
	build/segalloc completion bash >build/completions/segalloc.bash
	build/segalloc completion zsh >build/completions/_segalloc
	build/segalloc completion fish >build/completions/segalloc.fish
	DIST_CGO='$(CGO)' DIST_VERSION=$$(build/segalloc version | awk 'NR == 1 { print $$2 }') \
		DIST_TIME=$$(git log -1 --no-show-signature --format=%cI || echo 1970-01-01T00:00:00Z) \
		DIST_UNIX_TIME=$$(git log -1 --no-show-signature --format=%ct || echo 0) \
		$(GORELEASER) release --snapshot --clean
	mv build/goreleaser/*.tar.gz build/goreleaser/SHA256SUMS dist

# Install as users do, outside the checkout: from a git URL and from the archives. It needs git, tar, GoReleaser 2,
# a C compiler and a module proxy. It skips the shells that are missing, and building contrib/cu without CUDA_SDK.
install-test:
	GORELEASER='$(GORELEASER)' $(GO) test -C e2e -count 1 -timeout 30m -v ./install

# The tests that need a GPU and NCCL. One package at a time, since they measure free memory.
gpu-test:
	$(GO) test -tags gpu -run '^TestGPU' -count 1 -p 1 -parallel 3 -timeout 30m -v ./...

# The allocator's speed, and on a GPU that of its peers. SPEED takes flags of bench/speed, as in SPEED='-run Pair'.
# It prints tables, and leaves the samples in bin/speed.txt for benchstat.
bench:
	mkdir -p bin
	$(GO) build -o bin/speed ./bench/speed
	if nvidia-smi -L >/dev/null 2>&1; then bench/torch/build.sh bin/speed-peer && peer='-peer bin/speed-peer' || exit; fi; \
		bin/speed $$peer $(SPEED) bench/traces/*.pickle.gz > bin/speed.txt; status=$$?; \
		GO='$(GO)' bench/speed/tables.sh bin/speed.txt && exit $$status

# What each policy reserves.
bench-memory:
	$(GO) run ./bench/memory -limits bench/traces/*.gz bench/traces/long/*.gz
	$(GO) run ./bench/memory -limits bench/traces/more/*.gz
	$(GO) run ./bench/memory bench/replay/testdata/*.csv
	$(GO) run ./bench/memory -limits bench/replay/testdata/mixed/*.csv

# The snapshot tool, beside Python's pickle, and the viewer in Chromium.
bench-snapshots:
	$(GO) test -run '^$$' -bench Million -benchtime 3x -p 1 ./snapshot/... ./internal/analysis
	$(GO) test -C e2e -run '^$$' -bench Million -benchtime 3x ./viewer
	$(GO) run ./bench/snapshots

# Collectives, on a GPU with NCCL.
bench-collectives:
	$(GO) run ./bench/collectives
