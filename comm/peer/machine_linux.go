package peer

import (
	"cmp"
	"os"
	"strings"
)

// thisMachine is the same for processes that reach each other's abstract sockets:
// those of one kernel and one network namespace. Clones of a running machine differ by name.
func thisMachine() string {
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, namespaceErr := os.Readlink("/proc/self/ns/net")
	name, nameErr := os.Hostname()
	if cmp.Or(bootErr, namespaceErr, nameErr) != nil {
		return thisProcess()
	}
	return name + " " + strings.TrimSpace(string(boot)) + " " + namespace
}
