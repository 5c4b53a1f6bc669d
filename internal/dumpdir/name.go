package dumpdir

import (
	"encoding/base32"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"strings"
)

// stamp is what the name of a dump says of it. The times are Unix nanoseconds, by the clock of the host.
type stamp struct {
	Began, Written int64
	Host           uint16
}

// tag is the part of a name between the last hyphen and the extension.
type tag struct {
	Stamp  stamp
	Random uint32 // Containers can share a host name and a process ID, and a clock can be coarse.
	Check  uint32
}

var tagEncoding = base32.NewEncoding("0123456789abcdefghijklmnopqrstuv").WithPadding(base32.NoPadding)

func hostHash() uint16 {
	host, _ := os.Hostname() // Hosts without a name count as one.
	return uint16(crc32.ChecksumIEEE([]byte(host)))
}

// userID is part of every checksum, so that the dumps of users who share a directory are bounded apart.
var userID = os.Geteuid()

// name returns the name that has the tag, with the right checksum. A name that a user
// has chosen or changed lacks that checksum, so its file is never taken for an automatic dump.
func (t tag) name(kind, stem, extension string) string {
	t.Check = crc32.ChecksumIEEE(fmt.Appendf(nil, "%d/%s/%s/%s/%v/%d", userID, kind, stem, extension, t.Stamp, t.Random))
	packed, _ := binary.Append(nil, binary.BigEndian, t) // A struct of integers cannot fail.
	return stem + "-" + tagEncoding.EncodeToString(packed) + "." + extension
}

// newName needs an extension that has no hyphen.
func newName(kind, stem, extension string, at stamp) string {
	return tag{Stamp: at, Random: rand.Uint32()}.name(kind, stem, extension)
}

// parseName reports whether newName has made the name for this user and kind.
func parseName(kind, name string) (at stamp, ours bool) {
	hyphen := strings.LastIndexByte(name, '-')
	if hyphen < 0 {
		return stamp{}, false
	}
	text, extension, _ := strings.Cut(name[hyphen+1:], ".")
	packed, err := tagEncoding.DecodeString(text)
	if err != nil {
		return stamp{}, false
	}
	var t tag
	if _, err := binary.Decode(packed, binary.BigEndian, &t); err != nil {
		return stamp{}, false
	}
	return t.Stamp, t.name(kind, name[:hyphen], extension) == name
}
