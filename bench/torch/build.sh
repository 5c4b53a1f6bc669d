#!/bin/sh
# Builds the peer program of bench/speed against the PyTorch that python3 imports.
# Usage: build.sh OUTPUT. CUDA_HOME, CXX and PYTHON override the defaults.
set -eu
output=${1:?usage: build.sh OUTPUT}
cuda=${CUDA_HOME:-/usr/local/cuda}
torch=$("${PYTHON:-python3}" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
version=$("${PYTHON:-python3}" -c 'import importlib.metadata as m; print(m.version("torch"))' 2>/dev/null || echo unknown)
"${CXX:-g++}" -O2 -std=c++20 -Wall -pthread -DPYTORCH_VERSION="\"$version\"" -o "$output" "$(dirname "$0")/main.cpp" \
	-isystem "$torch/include" -isystem "$cuda/include" \
	-L"$torch/lib" -L"$cuda/lib64" -L"$cuda/lib64/stubs" -Wl,-rpath,"$torch/lib" -Wl,-rpath,"$cuda/lib64" \
	-lc10 -lc10_cuda -lcudart -lcuda
