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

	"github.com/segalloc/segalloc/internal/format/schema"
	"github.com/segalloc/segalloc/snapshot"
)

func stamp() string { return time.Now().UTC().Format("20060102T150405Z") }

var unsafeInName = regexp.MustCompile(`[^\w-]+`)

// FileName returns a name such as segalloc-http-node7-rank3-pid812-dev0-20260102T150405Z-9f3c01ab.pickle, for a file that is never removed.
// The random part is for containers, which can share a host name and a process ID. snap may be nil.
func FileName(cause string, snap *snapshot.Snapshot, format schema.Format) string {
	return fmt.Sprintf("%s-%08x.%s", stem(cause, snap), rand.Uint32(), Extension(format))
}

// stem returns the part of a name that tells a person where a snapshot is from.
func stem(cause string, snap *snapshot.Snapshot) string {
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
	return strings.Join(append(parts, stamp()), "-")
}

// FreeName returns a name that no file in the working directory has, for a snapshot
// fetched from host:port, such as segalloc-node7-6060-20260102T150405Z.pickle.
func FreeName(host string, format schema.Format) string {
	base := fmt.Sprintf("segalloc-%.100s-%s", strings.Trim(unsafeInName.ReplaceAllString(host, "-"), "-"), stamp())
	for n, name := 2, base; ; n, name = n+1, fmt.Sprint(base, "-", n) {
		if _, err := os.Lstat(name + "." + Extension(format)); err != nil {
			return name + "." + Extension(format)
		}
	}
}

// Extension returns pickle, json, pickle.gz or json.gz.
func Extension(format schema.Format) string {
	extension := "pickle"
	if format.JSON {
		extension = "json"
	}
	if format.Gzip {
		extension += ".gz"
	}
	return extension
}
