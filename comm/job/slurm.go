package job

import (
	"regexp"
	"strconv"
	"strings"
)

var (
	firstNodes = regexp.MustCompile(`^((?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+)(?:,|$)`)
	nodeRanges = regexp.MustCompile(`\[(\d+)[^\]]*\]`)
	taskCount  = regexp.MustCompile(`^(\d{1,6})(?:\(x(\d{1,6})\))?$`)
)

// firstHost returns the first name of a Slurm node list: gpu03 for "gpu[03-05,9],x".
func firstHost(list string) (host string, ok bool) {
	match := firstNodes.FindStringSubmatch(list)
	if match == nil {
		return "", false
	}
	return nodeRanges.ReplaceAllString(match[1], "$1"), true
}

// tasksOn returns a node's entry in counts such as "2(x3),1", which stands for 2,2,2,1.
func tasksOn(counts string, node int) (tasks int, ok bool) {
	for entry := range strings.SplitSeq(counts, ",") {
		match := taskCount.FindStringSubmatch(entry)
		if match == nil {
			break
		}
		nodes := 1
		if match[2] != "" {
			nodes, _ = strconv.Atoi(match[2])
		}
		if node -= nodes; node < 0 {
			tasks, _ = strconv.Atoi(match[1])
			return tasks, tasks > 0
		}
	}
	return 0, false
}
