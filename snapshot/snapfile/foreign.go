package snapfile

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/internal/format/input"
)

// headOf returns enough of the start of in to find any signature or mark in, and consumes nothing.
func headOf(in *input.Window) []byte {
	const length = 64 << 10
	in.Fill(length)
	return in.Rest()[:min(len(in.Rest()), length)]
}

const (
	unpackIt     = "; unpack it first"
	recordIt     = "; record a snapshot with torch.cuda.memory._record_memory_history and _dump_snapshot"
	useHang      = "; give it to segalloc hang"
	exportRaw    = "; export it to a name that ends in .raw.json.gz"
	oldPickle    = "a pickle of protocol 0 or 1; save it again with protocol 2 or later"
	torchSave    = "what torch.save writes; a snapshot comes from torch.cuda.memory._dump_snapshot"
	workbook     = "a workbook; save it as CSV"
	pprofProfile = "a pprof profile, such as JAX's device memory profile or segalloc's own export; open it with go tool pprof"
	xplane       = "an XPlane trace of JAX's or TensorFlow's profiler; open it with XProf or TensorBoard"
	oldPlot      = "a plot that PyTorch 2.0's _memory_viz made, without its snapshot; give the pickle that it was made from"
	savedPage    = "a page saved as an archive; save it as HTML"
	zipStart     = "PK\x03\x04"
)

// signatures are those of the files that get mistaken for snapshots. The first that fits names the file.
var signatures = []struct {
	offset int
	magic  string // a ? stands for any byte
	mark   string // The start of the file must also contain this text.
	what   string
}{
	{0, zipStart, "[Content_Types].xml", workbook},
	{0, zipStart, "spreadsheet", workbook},
	{0, zipStart, "\x93NUMPY", "an archive of NumPy arrays"},
	{0, zipStart, "", "a zip archive, like " + torchSave},
	{0, "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", "", torchSave},
	{0, "\x1f\x8b", "", "gzipped twice" + unpackIt},
	{0, "\x28\xb5\x2f\xfd", "", "packed with zstd" + unpackIt},
	{0, "\xfd7zXZ\x00", "", "packed with xz" + unpackIt},
	{0, "\x04\x22\x4d\x18", "", "packed with lz4" + unpackIt},
	{0, "7z\xbc\xaf\x27\x1c", "", "a 7-Zip archive" + unpackIt},
	{4, "1AY&SY", "", "packed with bzip2" + unpackIt},
	{257, "ustar\x0000", "", "a tar archive" + unpackIt},
	{257, "ustar  \x00", "", "a tar archive" + unpackIt},
	{0, "\xd0\xcf\x11\xe0", "", workbook},
	{0, "version https://git-lfs", "", "a Git LFS pointer; git lfs pull fetches the file itself"},
	{0, "(dp0\n", "", oldPickle},
	{0, "(lp0\n", "", oldPickle},
	{0, "}q\x00", "", oldPickle},
	{0, "]q\x00", "", oldPickle},

	// A profile begins with a sample type; Go's own begin with the period's type, after the time if they have one.
	{0, "\x0a\x04\x08?\x10", "", pprofProfile},
	{0, "\x5a\x04\x08?\x10", "", pprofProfile},
	{0, "\x48?????????\x5a\x04\x08", "", pprofProfile},
	{0, "\x0a", "\x12\x09/host:CPU", xplane},
	{0, "\x0a", "\x12\x0e/host:metadata", xplane},
	{0, "\x0a", "\x12\x0d/device:", xplane},
	{0, "\x0a", "\x12\x10Task Environment", xplane},
	{4, "\x00\x00\x00\x00", "brain.Event:", "a TensorBoard event file"},
	{0, "NVIDIA Tegra Profiler Report", "", "a report of Nsight Systems"},
	{0, "NVR\x00", "", "a report of Nsight Compute"},
	{0, "SQLite format 3\x00", "", "an SQLite database, such as Nsight Systems exports"},
	{0, "memray\x00", "", "a capture of Memray's"},
	{0, `{"displayTimeUnit"`, `"otherData":{"first_unix_us"`, "segalloc's export for Perfetto; give the snapshot that it was made from"},

	{4, "\x00\x00\x00\x00{\"", "", "a safetensors file of weights"},
	{0, "GGUF?\x00", "", "a GGUF file of weights"},
	{0, "\x93NUMPY", "", "a NumPy array"},
	{0, "\x89HDF\r\n", "", "an HDF5 file"},
	{0, "PAR1\x15", "", "a Parquet table"},
	{0, "\x89PNG", "", "a PNG image"},
	{0, "\xff\xd8\xff", "", "a JPEG image"},
	{0, "%PDF-", "", "a PDF document"},
	{0, "\x7fELF", "", "a program or a core dump"},
	{0, "From: <Saved by Blink>", "", savedPage},
	{0, "bplist00", "WebMainResource", savedPage},
}

// foreign says what a file that starts with head is, if it is of a known format that is not read.
func foreign(head []byte) string {
	for _, s := range signatures {
		if fits(head[min(s.offset, len(head)):], s.magic) && bytes.Contains(head, []byte(s.mark)) {
			return s.what
		}
	}
	return ""
}

func fits(head []byte, magic string) bool {
	for i := range len(magic) {
		if i == len(head) || magic[i] != '?' && magic[i] != head[i] {
			return false
		}
	}
	return true
}

// marks are texts that show what a pickle, JSON, a page or plain text is. The first that is found names the file.
// A file that is read may have one too, in a label or a title, so they are looked for only in one that is refused.
var marks = []struct{ mark, what string }{
	{"<title>segalloc</title>", "a page that segalloc view wrote; give the snapshot that it was made from"},
	{"<title>GPU Memory Timeline HTML</title>", "a picture of a memory timeline" + exportRaw},
	{"let alloc_data = ", oldPlot},
	{"let trace_data = ", oldPlot},
	{"Flame graph stack visualization", "a flame graph; give the snapshot that it was made from"},
	{"<!DOCTYPE html", "a web page without a snapshot"},
	{"<!doctype html", "a web page without a snapshot"},
	{"<html", "a web page without a snapshot"},
	{"<svg", "an SVG image"},

	{`"segalloc_flight"`, "a flight dump" + useHang},
	{"pg_config", "a dump of PyTorch's flight recorder" + useHang},
	{"profiling_name", "a dump of PyTorch's flight recorder" + useHang},
	{`"largest_free_bytes"`, "a report of segalloc's; give the snapshot that it was made from"},
	{`"rf_id"`, "an execution trace of PyTorch's, which has no allocations" + recordIt},
	{`"cell_type"`, "a Jupyter notebook"},
	{"active.all.allocated", "what torch.cuda.memory_stats returns, which has totals and no blocks" + recordIt},
	{"num_alloc_retries", "what torch.cuda.memory_stats returns, which has totals and no blocks" + recordIt},
	{"peak_bytes_in_use", "the memory statistics of a JAX device, which have totals and no blocks"},
	{"memory summary, device ID", "what torch.cuda.memory_summary prints, which has totals and no blocks" + recordIt},
	{"Self CPU total", "a table that PyTorch's profiler prints; give the trace from its export_chrome_trace"},
	{"out of memory. Tried to allocate", "a log with PyTorch's out-of-memory error" + recordIt},
	{"'total_size': ", "a snapshot as Python prints it; save it with pickle.dump or json.dump"},
	{"NVIDIA-SMI", "what nvidia-smi prints, which has totals and no blocks"},
	{"memory.used [MiB]", "what nvidia-smi prints, which has totals and no blocks"},
	{"HloModule ", "a dump of XLA's compiler"},
	{"BufferAssignment:", "a dump of XLA's compiler"},
}

// named returns err, or in its place an error that says what the file which starts with head is.
func named(err error, head []byte) error {
	class := ErrNotSnapshot
	switch {
	case errors.Is(err, ErrUnknownFormat):
		class = ErrUnknownFormat
	case errors.Is(err, ErrNotSnapshot), errors.Is(err, ErrCode), errors.Is(err, ErrDamaged):
	default:
		return err
	}
	for _, m := range marks {
		if bytes.Contains(head, []byte(m.mark)) {
			return fmt.Errorf("%w: it is %s", class, m.what)
		}
	}
	return err
}
