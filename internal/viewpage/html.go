package viewpage

import (
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"io"
	"maps"
	"slices"
	"strings"
)

//go:embed page
var sources embed.FS

// The sources, in the order in which they are joined.
var (
	styles  = []string{"theme.css", "layout.css", "panels.css", "job.css"}
	scripts = []string{
		"format.js", "dom.js", "data.js", "series.js", "history.js", "scene.js", "segment_life.js", "search.js",
		"surface.js", "axis.js", "size_scale.js", "chart.js", "chart_input.js", "map_layout.js", "map.js", "map_input.js",
		"answer.js", "details.js", "stack.js", "holders.js", "toolbar.js", "sight.js", "address.js", "app.js", "job.js", "start.js",
	}
)

func joined(names ...string) string {
	var all strings.Builder
	for _, name := range names {
		text, _ := sources.ReadFile("page/" + name) // they are compiled in
		all.Write(text)
	}
	// A browser hashes the text with its line ends changed to this.
	return strings.ReplaceAll(all.String(), "\r\n", "\n")
}

// allow returns the term of a Content-Security-Policy that admits exactly this text.
func allow(text string) string {
	sum := sha256.Sum256([]byte(text))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

// Page is what one HTML file holds: a snapshot, or some parts of a job.
type Page struct {
	Snapshot Data
	// Overview is shown unless the query of the address, as in "?file=3", names one of Files.
	Overview template.HTML
	// Files has snapshots by the number of their row in the overview.
	Files map[int]Data
}

// Write writes the page in one call.
func (p Page) Write(w io.Writer) error {
	var data strings.Builder
	add := func(id string, d Data) { // As base64, the data cannot end the element that holds it.
		fmt.Fprintf(&data, `<script id="%s" type="application/octet-stream">%s</script>`, id, base64.StdEncoding.EncodeToString(d))
	}
	if p.Snapshot != nil {
		add("data", p.Snapshot)
	}
	for _, row := range slices.Sorted(maps.Keys(p.Files)) {
		add(fmt.Sprint("data-", row), p.Files[row])
	}
	style := joined(styles...)
	script := "'use strict';\n" + joined(scripts...)
	policy := "default-src 'none'; script-src " + allow(script) + "; style-src " + allow(style) +
		"; img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
	_, err := io.WriteString(w, strings.NewReplacer(
		"{{policy}}", policy, "{{style}}", style, "{{script}}", script, "{{overview}}", string(p.Overview), "{{data}}", data.String(),
	).Replace(joined("page.html")))
	return err
}
