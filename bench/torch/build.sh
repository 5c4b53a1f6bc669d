#!/bin/sh
# Builds replay.cpp against the PyTorch that python3 imports.
# Usage: build.sh OUTPUT. CUDA_HOME, CXX and PYTHON override the defaults.
set -eu
output=${1:?usage: build.sh OUTPUT}
cuda=${CUDA_HOME:-/usr/local/cuda}
torch=$("${PYTHON:-python3}" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
"${CXX:-g++}" -O2 -std=c++20 -Wall -o "$output" "$(dirname "$0")/replay.cpp" \
	-isystem "$torch/include" -isystem "$cuda/include" \
	-L"$torch/lib" -L"$cuda/lib64" -Wl,-rpath,"$torch/lib" -Wl,-rpath,"$cuda/lib64" \
	-lc10 -lc10_cuda -lcudart
