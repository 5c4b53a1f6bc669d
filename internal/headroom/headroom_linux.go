package headroom

import (
	"fmt"
	"os"
	"path"
	"runtime"
	"strconv"
	"strings"
	"syscall"
)

// arena is the step in which the runtime takes address space for the heap.
const arena = 64 << 20

func headroom() int64 {
	used, resident := usage()
	var heap runtime.MemStats
	runtime.ReadMemStats(&heap)
	return max(0, min(
		rlimit(syscall.RLIMIT_AS)-used[syscall.RLIMIT_AS]+int64(heap.HeapIdle)-arena,
		rlimit(syscall.RLIMIT_DATA)-used[syscall.RLIMIT_DATA]+int64(heap.HeapIdle),
		min(machineLimit(), cgroupLimit("/"))-resident+int64(heap.HeapIdle-heap.HeapReleased),
	))
}

// usage returns what the process has of each resource that a cap may be on, and its resident bytes.
func usage() (used map[int]int64, resident int64) {
	var mapped, data, skipped int64
	statm, _ := os.ReadFile("/proc/self/statm") // If the file is missing, nothing counts as used.
	_, _ = fmt.Sscan(string(statm), &mapped, &resident, &skipped, &skipped, &skipped, &data)
	page := int64(os.Getpagesize())
	return map[int]int64{syscall.RLIMIT_AS: mapped * page, syscall.RLIMIT_DATA: data * page}, resident * page
}

func rlimit(resource int) int64 {
	var limit syscall.Rlimit
	if syscall.Getrlimit(resource, &limit) != nil {
		return unbounded
	}
	return int64(min(limit.Cur, unbounded))
}

func machineLimit() int64 {
	var info syscall.Sysinfo_t
	if syscall.Sysinfo(&info) != nil {
		return unbounded
	}
	return (int64(info.Totalram) + int64(info.Totalswap)) * int64(info.Unit)
}

// cgroupLimit returns the least limit on the process's control group and those above it.
func cgroupLimit(root string) int64 {
	least := int64(unbounded)
	groups, _ := os.ReadFile(path.Join(root, "proc/self/cgroup")) // If the file is missing, there are no control groups.
	for line := range strings.Lines(string(groups)) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controller, group, _ := strings.Cut(rest, ":")
		file, ok := map[string]string{"": "memory.max", "memory": "memory.limit_in_bytes"}[controller]
		for dir := path.Clean("/" + group); ok; dir, ok = path.Dir(dir), dir != "/" {
			text, _ := os.ReadFile(path.Join(root, "sys/fs/cgroup", controller, dir, file))
			if limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
				least = min(least, limit)
			}
		}
	}
	return least
}
