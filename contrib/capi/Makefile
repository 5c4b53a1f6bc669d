GO ?= go
GOLANGCI_LINT ?= golangci-lint
PREFIX ?= /usr/local
LIBRARY ?= build/libsegalloc.so
# A CUDA SDK: the folder that has include/cuda_runtime_api.h.
CUDA_RUNTIME ?= $(or $(CUDA_HOME),/usr/local/cuda)
# What example and bench run on.
BACKEND ?= auto

# Its number rises only if a program that was built against an earlier header would break.
soname := libsegalloc.so.1
strict := -std=c99 -O2 -Wall -Wextra -Werror -pedantic -pthread -Iinclude
link := $(LIBRARY) -Wl,-rpath,'$(abspath $(dir $(LIBRARY)))'
gpu_test := internal/abitest/testdata/gpu.c

.PHONY: library install example bench test lint gpu-test

# Go cannot be unloaded, hence nodelete.
library:
	CGO_ENABLED=1 $(GO) build -buildmode=c-shared -trimpath -tags '$(TAGS)' -o '$(LIBRARY)' \
		-ldflags="-s -extldflags '-Wl,-soname,$(soname) -Wl,-z,nodelete \"-Wl,--version-script=$(CURDIR)/exports.map\"'" .
	rm -f '$(LIBRARY:.so=.h)'
	ln -sf '$(notdir $(LIBRARY))' '$(dir $(LIBRARY))$(soname)'

install: library
	install -D -m 755 '$(LIBRARY)' '$(DESTDIR)$(PREFIX)/lib/$(soname)'
	ln -sf $(soname) '$(DESTDIR)$(PREFIX)/lib/libsegalloc.so'
	install -D -m 644 include/segalloc.h '$(DESTDIR)$(PREFIX)/include/segalloc.h'

example bench: library
	mkdir -p build
	$(CC) $(strict) -o build/$@ $@/main.c $(link)
	build/$@ $(BACKEND)

# Package abitest builds the library, and runs C programs against it.
test:
	$(GO) test -race -count=1 ./...

lint:
	$(GO) mod tidy -diff
	$(GO) vet -tags gpu,sabotage ./...
	$(GOLANGCI_LINT) run --build-tags sabotage
ifneq ($(wildcard $(CUDA_RUNTIME)/include/cuda_runtime_api.h),)
	$(CC) $(strict) -isystem '$(CUDA_RUNTIME)/include' -c -o /dev/null $(gpu_test)
endif

# It needs NCCL 2.30.3 or later, to put two ranks on one GPU.
gpu-test: library
	mkdir -p build
	$(CC) $(strict) -isystem '$(CUDA_RUNTIME)/include' -o build/gpu-test $(gpu_test) $(link) \
		-L'$(CUDA_RUNTIME)/lib64' -L'$(CUDA_RUNTIME)/lib' -Wl,-rpath,'$(CUDA_RUNTIME)/lib64:$(CUDA_RUNTIME)/lib' -lcudart -ldl
	build/gpu-test build/nccl.log
