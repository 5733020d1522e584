#!/bin/sh
# Runs the kernel tests on a copy of the library built with the address and undefined-behaviour sanitizers.
# Usage, from the repository's root: service/kernels/sanitize.sh PYTHON
set -eu
copy=$(mktemp -d)
trap 'rm -r "$copy"' EXIT
cp -r service/ap2serve "$copy"
g++ -std=c++17 -O2 -g -shared -fPIC -fopenmp-simd -fno-math-errno -Wall -Wextra -Werror \
  -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
  service/kernels/cpu.cc -o "$copy/ap2serve/backend/_cpu.abi3.so"

# libstdc++ is preloaded so that the sanitizer finds the exception functions that it wraps.
# Python does not free everything at exit, so leaks are not reported.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="$copy" \
  "$1" -m pytest -q --capture=sys tests/serve/backend --ignore tests/serve/backend/test_bench.py
