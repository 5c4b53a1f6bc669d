module github.com/segalloc/segalloc/contrib/capi

go 1.26.0

require (
	github.com/ebitengine/purego v0.11.3
	github.com/segalloc/segalloc v0.0.0-20270102121516-74eda9c26f56
	github.com/stretchr/testify v1.12.1
)

require (
	github.com/google/btree v1.1.3 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
	golang.org/x/sys v0.50.0 // indirect
	golang.org/x/text v0.43.0 // indirect
)

replace github.com/segalloc/segalloc => ../..
