package atomicfile

import "os"

// bootID tells the running kernel from every other. Unlike a host name, it is the same in all the containers of a machine.
func bootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(id), err
}
