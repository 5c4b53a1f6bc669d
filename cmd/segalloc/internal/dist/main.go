// Dist builds the command's archives and their checksums into dist/. It is make dist, and runs in the root of the repository.
//
// One commit and one Go release give the same bytes anywhere; the archive that has NVML also needs the same C compiler.
package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/cli"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/version"
	"github.com/segalloc/segalloc/device"
)

const (
	outDir   = "dist"
	sumsFile = "SHA256SUMS"
)

var platforms = []platform{{"darwin", "amd64"}, {"darwin", "arm64"}, {"linux", "amd64"}, {"linux", "arm64"}}

func main() {
	log.SetFlags(0)
	if err := run(context.Background()); err != nil {
		log.Fatal("dist: ", err)
	}
}

func run(ctx context.Context) error {
	shared, err := documents(os.DirFS("."))
	if err != nil {
		return err
	}
	for shell, name := range map[string]string{"bash": "segalloc.bash", "zsh": "_segalloc", "fish": "segalloc.fish"} {
		var script bytes.Buffer
		if cli.Run(ctx, []string{"completion", shell}, nil, &script, os.Stderr) != 0 {
			return errors.New("no completion script for " + shell)
		}
		shared = append(shared, file{"completions/" + name, 0o644, script.Bytes()})
	}
	if err := clearOut(); err != nil {
		return err
	}
	var sums strings.Builder
	var last version.Build
	for _, p := range platforms {
		c, err := p.build(ctx)
		if err != nil {
			return fmt.Errorf("%s/%s: %w", p.os, p.arch, err)
		}
		top := fmt.Sprintf("segalloc-%s-%s-%s", c.Version, c.OS, c.Arch)
		packed, err := archive(top, c.time, append([]file{{"segalloc", 0o755, c.binary}}, shared...))
		if err != nil {
			return err
		}
		name := top + ".tar.gz"
		if err := os.WriteFile(filepath.Join(outDir, name), packed, 0o644); err != nil {
			return err
		}
		fmt.Fprintf(&sums, "%x  %s\n", sha256.Sum256(packed), name)
		fmt.Printf("%s/%-*s  %v  %s\n", outDir, len(name)+len("darwin")-len(c.OS), name, device.Size(len(packed)), c.traits())
		last = c.Build
	}
	if last.Version == version.Unknown {
		fmt.Println("Note: Go found no git checkout here, so these builds do not know their version.")
	} else if last.Modified {
		fmt.Println("Note: these builds have changes that are not committed.")
	}
	return os.WriteFile(filepath.Join(outDir, sumsFile), []byte(sums.String()), 0o644)
}

// documents reads the README, the pages that it links to, and the licence if there is one.
func documents(repo fs.FS) (files []file, err error) {
	for _, pattern := range []string{"README.md", "LICEN[CS]E*", "docs/*.md", "docs/images/*", "contrib/*/README.md"} {
		names, err := fs.Glob(repo, pattern)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			data, err := fs.ReadFile(repo, name)
			if err != nil {
				return nil, err
			}
			files = append(files, file{name, 0o644, data})
		}
	}
	if len(files) == 0 {
		return nil, errors.New("there is no README.md here: run make dist in the root of the repository")
	}
	return files, nil
}

// clearOut removes what an earlier run made, so that the checksums cover every archive in outDir.
func clearOut() error {
	old, err := filepath.Glob(filepath.Join(outDir, "segalloc-*.tar.gz"))
	for _, name := range append(old, filepath.Join(outDir, sumsFile)) {
		err = errors.Join(err, os.RemoveAll(name))
	}
	return errors.Join(err, os.MkdirAll(outDir, 0o755))
}
