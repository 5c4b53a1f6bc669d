package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
)

const module = "github.com/segalloc/segalloc"

type listed struct{ ImportPath, Name, Dir, Export string }

func internal(path string) bool { return slices.Contains(strings.Split(path, "/"), "internal") }

// load returns the packages that users can import, as the compiler describes them.
func load(ctx context.Context) ([]*types.Package, error) {
	all, err := goList(ctx, module+"/...")
	if err != nil {
		return nil, err
	}
	args := []string{"-export"}
	for _, p := range all {
		// Reading the folder ties go test's cached result to the files in it.
		if _, err := os.ReadDir(p.Dir); err != nil {
			return nil, err
		}
		if p.Name != "main" && !internal(p.ImportPath) {
			args = append(args, p.ImportPath)
		}
	}
	public, err := goList(ctx, args...)
	if err != nil {
		return nil, err
	}
	var packages []*types.Package
	for _, p := range public {
		compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(string) (io.ReadCloser, error) { return os.Open(p.Export) })
		described, err := compiled.Import(p.ImportPath)
		if err != nil {
			return nil, err
		}
		packages = append(packages, described)
	}
	return packages, nil
}

func goList(ctx context.Context, args ...string) (all []listed, err error) {
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, "go", append([]string{"list", "-json=ImportPath,Name,Dir,Export"}, args...)...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go list: %w\n%s", err, &stderr)
	}
	for stream := json.NewDecoder(bytes.NewReader(out)); stream.More(); {
		var p listed
		if err := stream.Decode(&p); err != nil {
			return nil, err
		}
		all = append(all, p)
	}
	return all, nil
}
