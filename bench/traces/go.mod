// This file keeps the recordings out of the module that users download.
module github.com/segalloc/segalloc/bench/traces

go 1.26
