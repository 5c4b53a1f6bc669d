#!/bin/sh
# Prints the samples of bench/speed as tables, one for each benchmark and unit, with the allocators side by side.
#
#	bench/speed/tables.sh [benchstat's flags] SAMPLES
#
# benchstat is run by version, so that the users of this module do not inherit its requirements.
exec "${GO:-go}" run golang.org/x/perf/cmd/benchstat@v0.0.0-20260908200009-22c9c6c9d4da \
	-table .config,.name,/phase -row .fullname -col /allocator "$@"
