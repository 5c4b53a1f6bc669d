package viewer

import (
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"io"
	"strings"
)

//go:embed page
var sources embed.FS

// The sources, in the order in which they are joined.
var (
	styles  = []string{"theme.css", "layout.css", "panels.css"}
	scripts = []string{
		"format.js", "dom.js", "data.js", "series.js", "history.js", "scene.js", "segment_life.js", "search.js",
		"surface.js", "axis.js", "size_scale.js", "chart.js", "chart_input.js", "map_layout.js", "map.js", "map_input.js",
		"answer.js", "details.js", "stack.js", "holders.js", "toolbar.js", "sight.js", "address.js", "app.js",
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

// writePage puts data into the page. As base64, it cannot end the element that holds it.
func writePage(w io.Writer, data []byte) error {
	style, script := joined(styles...), "'use strict';\n"+joined(scripts...)
	policy := "default-src 'none'; script-src " + allow(script) + "; style-src " + allow(style) +
		"; img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
	_, err := io.WriteString(w, strings.NewReplacer(
		"{{policy}}", policy, "{{style}}", style, "{{script}}", script, "{{data}}", base64.StdEncoding.EncodeToString(data),
	).Replace(joined("page.html")))
	return err
}
