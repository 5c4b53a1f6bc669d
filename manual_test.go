package segalloc_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// filesEndingIn returns the text of each such file in the repository, by its path.
func filesEndingIn(t *testing.T, extension string) map[string]string {
	files := map[string]string{}
	require.NoError(t, filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		isOutput := slices.Contains([]string{"bin", "build", "dist"}, entry.Name())
		isHidden := path != "." && strings.HasPrefix(entry.Name(), ".")
		if entry.IsDir() && (isOutput || isHidden) {
			return fs.SkipDir
		}
		if filepath.Ext(path) != extension {
			return nil
		}
		text, err := os.ReadFile(path)
		files[path] = string(text)
		return err
	}))
	require.NotEmpty(t, files)
	return files
}

// CI builds every Go file, so a listing that is an excerpt of one is known to compile. Most are in examples/manual.
func TestEveryGoListingIsAnExcerptOfAGoFile(t *testing.T) {
	withoutLayout := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	var sources []string
	for _, source := range filesEndingIn(t, ".go") {
		sources = append(sources, withoutLayout(source))
	}
	listings := 0
	for page, text := range filesEndingIn(t, ".md") {
		for _, match := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			listings++
			listing := withoutLayout(match[1])
			found := slices.ContainsFunc(sources, func(source string) bool { return strings.Contains(source, listing) })
			assert.True(t, found, "no Go file has this listing of %s:\n%s", page, match[1])
		}
	}
	assert.Positive(t, listings)
}

// anchors returns the names that GitHub gives to the headings of a page.
func anchors(text string) (names []string) {
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(text, -1) {
		name := punctuation.ReplaceAllString(strings.ToLower(heading[1]), "")
		names = append(names, strings.ReplaceAll(name, " ", "-"))
	}
	return names
}

func TestEveryLinkWithinTheRepositoryLeadsSomewhere(t *testing.T) {
	pages := filesEndingIn(t, ".md")
	links := 0
	for page, text := range pages {
		for _, link := range regexp.MustCompile(`\]\(([^):\s]+)\)`).FindAllStringSubmatch(text, -1) {
			links++
			file, anchor, hasAnchor := strings.Cut(link[1], "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			_, err := os.Stat(target)
			if assert.NoError(t, err, "in %s", page) && hasAnchor {
				assert.Contains(t, anchors(pages[target]), anchor, "%s links to %s", page, link[1])
			}
		}
	}
	assert.Positive(t, links)
}
