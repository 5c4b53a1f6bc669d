package main

import (
	"debug/elf"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The archives themselves are tested in internal/installtest.

func TestNewestGlibcGoesByNumber(t *testing.T) {
	assert.Equal(t, "2.34", newestGlibc([]elf.ImportedSymbol{
		{Version: "GLIBC_2.4"}, {Version: "GLIBC_2.34"}, {Version: "GLIBC_2.3.2"}, {Version: "GLIBC_PRIVATE"}, {Version: "GCC_3.0"}, {},
	}))
	assert.Empty(t, newestGlibc([]elf.ImportedSymbol{{Name: "dlopen"}}))
}

func TestDocumentsTakeALicenceIfThereIsOne(t *testing.T) {
	repo := fstest.MapFS{"README.md": {}, "go.mod": {}, "docs/a.md": {}}
	files, err := documents(repo)
	require.NoError(t, err)
	assert.Len(t, files, 2)
	repo["LICENSE"] = &fstest.MapFile{Data: []byte("terms")}
	files, err = documents(repo)
	require.NoError(t, err)
	assert.Contains(t, files, file{"LICENSE", 0o644, []byte("terms")})

	_, err = documents(fstest.MapFS{})
	assert.ErrorContains(t, err, "root of the repository")
}
