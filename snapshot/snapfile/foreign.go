package snapfile

import "bytes"

// signatureLength is enough of a file to find any signature in.
const signatureLength = 512

const (
	unpackIt  = "; unpack it first"
	oldPickle = "a pickle of protocol 0 or 1; save it again with protocol 2 or later"
	torchSave = "what torch.save writes; a snapshot comes from torch.cuda.memory._dump_snapshot"
)

// signatures are those of the files that get mistaken for snapshots.
var signatures = []struct {
	offset      int
	magic, what string
}{
	{0, "PK\x03\x04", "a zip archive, like " + torchSave},
	{0, "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", torchSave},
	{0, "\x1f\x8b", "gzipped twice" + unpackIt},
	{0, "\x28\xb5\x2f\xfd", "packed with zstd" + unpackIt},
	{0, "\xfd7zXZ\x00", "packed with xz" + unpackIt},
	{4, "1AY&SY", "packed with bzip2" + unpackIt},
	{257, "ustar\x0000", "a tar archive" + unpackIt},
	{257, "ustar  \x00", "a tar archive" + unpackIt},
	{0, "\xd0\xcf\x11\xe0", "a workbook; save it as CSV"},
	{0, "version https://git-lfs", "a Git LFS pointer; git lfs pull fetches the file itself"},
	{0, "<!DOCTYPE html", "a web page"},
	{0, "<!doctype html", "a web page"},
	{0, "(dp0\n", oldPickle},
	{0, "(lp0\n", oldPickle},
	{0, "}q\x00", oldPickle},
	{0, "]q\x00", oldPickle},
}

// foreign says what a file that starts with head is, if it is of a known format that is not read.
func foreign(head []byte) string {
	if bytes.HasPrefix(head, []byte("PK\x03\x04")) && (bytes.Contains(head, []byte("[Content_Types].xml")) || bytes.Contains(head, []byte("spreadsheet"))) {
		return "a workbook; save it as CSV"
	}
	for _, s := range signatures {
		if bytes.HasPrefix(head[min(s.offset, len(head)):], []byte(s.magic)) {
			return s.what
		}
	}
	return ""
}
