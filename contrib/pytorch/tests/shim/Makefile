# Tests the shim against one PyTorch and one CUDA, each given as a conda prefix. The parent's Makefile calls this.
# OUT/torch/lib is laid out as PyTorch's own, with the fakes for its CUDA libraries.
lib := $(OUT)/torch/lib
sources := ../../segalloc_torch/shim
flags := -std=c++20 -fPIC -pthread -Wall -Wextra -Werror -DC10_CUDA_NO_CMAKE_CONFIGURE_FILE \
	-isystem $(TORCH)/include -isystem $(CUDA)/targets/x86_64-linux/include
objects := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp))

# conda's libc10 may need a newer libstdc++ than the compiler's. The one in STDCXX serves at run time.
test: $(OUT)/tests
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
		HOME=$$folder TMPDIR=$$folder LD_LIBRARY_PATH=$(OUT):$(lib):$(STDCXX) $< $(LIBRARY) $(ONLY)

.PHONY: test

shim := $(wildcard $(sources)/*.* $(sources)/nccl/*) ../../../capi/include/segalloc.h

$(OUT)/tests: $(objects) $(OUT)/libshim.so
	$(CXX) -pthread -o $@ $(objects) -L$(OUT) -L$(lib) -Wl,-rpath-link,$(lib),--allow-shlib-undefined \
		-lshim -lc10 -ltorch_cuda -l:libnccl.so.2 -l:libcuda.so.1 -ldl

$(OUT)/%.o: %.cpp harness.h $(wildcard ../fakes/*.h) $(lib)/libcuda.so.1
	$(CXX) $(flags) -c -o $@ $<

$(OUT)/ending_test.o: private flags += -I../../../capi/include
$(OUT)/ending_test.o: $(shim)

$(OUT)/libshim.so: $(shim) $(lib)/libtorch_cuda.so
	$(CXX) $(flags) -O2 -shared -fvisibility=hidden -I../../../capi/include -o $@ $(sources)/shim.cpp -L$(lib) -ltorch_cuda

# As in PyTorch's own, the table of its imports is read-only once it has been loaded.
$(lib)/libtorch_cuda.so: ../fakes/torch_cuda.cpp ../fakes/traceback.cpp ../fakes/process_group.cpp $(lib)/libnccl.so.2
	ln -sf $(TORCH)/lib/libc10.so $(lib)/libc10.so
	ln -sf libtorch_cuda.so $(lib)/libc10_cuda.so
	ln -sf libtorch_cuda.so $(lib)/libtorch_cpu.so
	$(CXX) $(flags) -shared -Wl,-soname,libtorch_cuda.so,-rpath,$(lib),-z,relro,-z,now -o $@ $(filter %.cpp,$^) \
		-L$(lib) -lc10 -l:libnccl.so.2 -l:libcuda.so.1

$(lib)/libnccl.so.2: ../fakes/nccl.cpp $(wildcard ../fakes/*.h) $(lib)/libcuda.so.1
	$(CXX) $(flags) -shared -Wl,-soname,libnccl.so.2,-rpath,$(lib) -o $@ $< -L$(lib) -l:libcuda.so.1

$(lib)/libcuda.so.1: ../fakes/gpu.cpp ../fakes/driver.cpp ../fakes/runtime.cpp ../fakes/gpu.h
	mkdir -p $(lib)
	$(CXX) $(flags) -shared -Wl,-soname,libcuda.so.1 -o $@ $(filter %.cpp,$^)
