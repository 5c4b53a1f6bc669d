package main

import (
	"bufio"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/segalloc/segalloc/internal/testenv"
)

// With fakeVariable set, the test binary is a peer program. The value is how PyTorch
// misbehaves, as in "crash:pairs 1 2" or "hang:pairs": at a request that begins so.
const fakeVariable = "SPEED_TEST_PEER"

func TestMain(m *testing.M) {
	if fault, ok := os.LookupEnv(fakeVariable); ok {
		fakePeer(os.Args[1], fault)
	}
	testenv.Main(m)
}

// fakePeer claims 1,000 ns an operation, or 2,000 with expandable segments. It grows in its first 12 passes.
func fakePeer(name, fault string) {
	cost := 1000
	switch os.Getenv("PYTORCH_CUDA_ALLOC_CONF") {
	case "":
	case "expandable_segments:True":
		cost = 2000
	default:
		os.Exit(1)
	}
	how, at, _ := strings.Cut(fault, ":")
	passes, count := 0, 0
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		if name == pytorch && how != "" && strings.HasPrefix(in.Text(), at) {
			if how == "hang" {
				time.Sleep(time.Hour)
			}
			os.Exit(1)
		}
		request, rest, _ := strings.Cut(in.Text(), " ")
		var args []int
		for _, field := range strings.Fields(rest) {
			n, _ := strconv.Atoi(field)
			args = append(args, n)
		}
		switch request {
		case "":
		case "versions":
			fmt.Println(`{"versions":{"pytorch":"0.1"}}`)
		case "load":
			count = args[2]
			for range count {
				in.Scan()
			}
			fmt.Println("{}")
		case "passes":
			grew := min(args[0], max(12-passes, 0))
			passes += args[0]
			fmt.Printf(`{"ops":%d,"ns":%d,"grew":%d,"peak_reserved":%d}`+"\n", args[0]*count, args[0]*count*cost, grew, 8<<20)
		case "latencies":
			fmt.Printf(`{"ops":%d,"p50":11,"p99":22,"worst":33,"clock":4}`+"\n", count)
		case "statistics":
			fmt.Println(`{"statistics":{"allocation.all.allocated":2,"allocation.all.peak":77}}`)
		case "pairs":
			ops := args[0] * args[1] * (1 + args[5])
			fmt.Printf(`{"ops":%d,"ns":%d}`+"\n", ops, ops*(cost+args[5])) // 1 ns more shows that two blocks were asked for
		case "first":
			fmt.Printf(`{"ops":1,"ns":%d}`+"\n", args[0])
		case "reset":
			passes = 0
			fmt.Println("{}")
		default:
			os.Exit(1)
		}
	}
	os.Exit(0)
}
