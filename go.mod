module github.com/segalloc/segalloc

go 1.26.0

require (
	github.com/NVIDIA/go-nvml v0.13.0-1 // later ones make go install print warnings of deprecated calls
	github.com/ebitengine/purego v0.11.3
	github.com/google/btree v1.1.3
	github.com/google/pprof v0.0.0-20261118010117-084b33a85f63
	github.com/spf13/cobra v1.10.2
	github.com/stretchr/testify v1.12.1
	golang.org/x/sync v0.24.0
	golang.org/x/sys v0.50.0
	golang.org/x/term v0.48.0
	golang.org/x/text v0.43.0
)

require (
	github.com/inconshreveable/mousetrap v1.1.0 // indirect
	github.com/spf13/pflag v1.0.9 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
)
