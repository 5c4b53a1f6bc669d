package autodump

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// Stamp is the layout of the time in a file's name, which is in UTC.
const Stamp = "20060102T150405Z"

var unsafeInName = regexp.MustCompile(`[^\w-]+`)

// FileName returns a name such as segalloc-oom-node7-rank3-pid812-dev0-20260102T150405Z-9f3c01ab.pickle.
// The random part is for containers, which can share a host name and a process ID. snap may be nil.
func FileName(cause string, snap *snapshot.Snapshot, format snapfile.Format) string {
	parts := []string{"segalloc", cause}
	if host, err := os.Hostname(); err == nil {
		host, _, _ = strings.Cut(host, ".")
		parts = append(parts, fmt.Sprintf("%.63s", unsafeInName.ReplaceAllString(host, "_")))
	}
	if rank, err := strconv.ParseUint(cmp.Or(os.Getenv("RANK"), os.Getenv("OMPI_COMM_WORLD_RANK"), os.Getenv("SLURM_PROCID")), 10, 32); err == nil {
		parts = append(parts, fmt.Sprint("rank", rank))
	}
	parts = append(parts, fmt.Sprint("pid", os.Getpid()))
	if snap != nil && len(snap.Devices) == 1 {
		parts = append(parts, fmt.Sprint("dev", snap.Devices[0].Ordinal))
	}
	parts = append(parts, time.Now().UTC().Format(Stamp), fmt.Sprintf("%08x", rand.Uint32()))
	return strings.Join(parts, "-") + "." + Extension(format)
}

// Extension returns pickle, json, pickle.gz or json.gz.
func Extension(format snapfile.Format) string {
	extension := "pickle"
	if format.JSON {
		extension = "json"
	}
	if format.Gzip {
		extension += ".gz"
	}
	return extension
}
