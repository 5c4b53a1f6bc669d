# Tests the shim against one PyTorch and one CUDA, each given as a conda prefix. The parent's Makefile calls this.
# OUT/torch/lib is laid out as PyTorch's own, with the fakes for its CUDA libraries.
lib := $(OUT)/torch/lib
sources := ../../segalloc_torch/shim
flags := -std=c++20 -fPIC -pthread -Wall -Wextra -Werror -DC10_CUDA_NO_CMAKE_CONFIGURE_FILE \
	-isystem $(TORCH)/include -isystem $(CUDA)/targets/x86_64-linux/include
objects := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp))

# conda's libc10 may need a newer libstdc++ than the compiler's. The one in STDCXX serves at run time.
test: $(OUT)/tests
	LD_LIBRARY_PATH=$(OUT):$(lib):$(STDCXX) $< $(LIBRARY) $(ONLY)

.PHONY: test

$(OUT)/tests: $(objects) $(OUT)/libshim.so
	$(CXX) -pthread -o $@ $(objects) -L$(OUT) -L$(lib) -Wl,-rpath-link,$(lib),--allow-shlib-undefined \
		-lshim -lc10 -ltorch_cuda -l:libcuda.so.1 -ldl

$(OUT)/%.o: %.cpp harness.h ../fakes/gpu.h $(lib)/libcuda.so.1
	$(CXX) $(flags) -c -o $@ $<

$(OUT)/ending_test.o: private flags += -I../../../capi/include
$(OUT)/ending_test.o: $(wildcard $(sources)/*.h) ../../../capi/include/segalloc.h

$(OUT)/libshim.so: $(wildcard $(sources)/*) ../../../capi/include/segalloc.h $(lib)/libtorch_cuda.so
	$(CXX) $(flags) -O2 -shared -fvisibility=hidden -I../../../capi/include -o $@ $(sources)/shim.cpp -L$(lib) -ltorch_cuda

$(lib)/libtorch_cuda.so: ../fakes/torch_cuda.cpp $(lib)/libcuda.so.1
	ln -sf $(TORCH)/lib/libc10.so $(lib)/libc10.so
	ln -sf libtorch_cuda.so $(lib)/libc10_cuda.so
	$(CXX) $(flags) -shared -Wl,-soname,libtorch_cuda.so,-rpath,$(lib) -o $@ $< -L$(lib) -lc10 -l:libcuda.so.1

$(lib)/libcuda.so.1: ../fakes/gpu.cpp ../fakes/driver.cpp ../fakes/runtime.cpp ../fakes/gpu.h
	mkdir -p $(lib)
	$(CXX) $(flags) -shared -Wl,-soname,libcuda.so.1 -o $@ $(filter %.cpp,$^)
