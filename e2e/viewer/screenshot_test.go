package viewer_test

import (
	"flag"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/e2e/internal/browser"
)

var screenshot = flag.Bool("screenshot", false, "write docs/images/oom.png")

func TestScreenshot(t *testing.T) {
	if !*screenshot {
		t.Skip("it runs with -screenshot")
	}
	p := open(t, browser.Start(t), written(t, recorded(t, "oom.pickle"), "oom.pickle"))
	p.Click(p.Find(".culprit"))
	require.Contains(t, p.Text("#details"), "This block pins its segment.")
	require.NoError(t, os.WriteFile("../../docs/images/oom.png", p.Screenshot(), 0o644))
}
