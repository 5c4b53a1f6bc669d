package alloc_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
)

// orExit stands for a program's own handling of errors.
func orExit[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func ExampleAllocator_NewPool() {
	a := orExit(alloc.New(orExit(host.Open(host.Config{}))))
	kv := orExit(a.NewPool("kv", alloc.PoolLimit(64*device.MiB)))
	orExit(kv.Alloc(48*device.MiB, nil))

	var oom *alloc.OOMError
	if _, err := kv.Alloc(32*device.MiB, nil); errors.As(err, &oom) {
		fmt.Printf("%s is %v: %v live under a limit of %v\n", oom.Pool, oom.Reason, oom.Allocated, oom.Limit)
	}
	fmt.Println(a.Close())
	// Output:
	// kv is really full: 48 MiB live under a limit of 64 MiB
	// <nil>
}

func ExampleScope() {
	a := orExit(alloc.New(orExit(host.Open(host.Config{}))))
	step := a.NewScope("step")
	for range 3 {
		orExit(step.Alloc(8*device.MiB, nil))
		loss := orExit(step.Alloc(4, nil))
		if err := errors.Join(step.Keep(loss), step.Free()); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Printf("%+v\n", a.Labels()["step"])
	fmt.Println(a.Close())
	// Output:
	// {Blocks:3 Bytes:12 B PeakBytes:8.00 MiB}
	// <nil>
}

func ExampleWithConf() {
	dev := orExit(host.Open(host.Config{}))
	_, err := alloc.New(dev, alloc.WithConf("max_split_size:128"))
	fmt.Println(err)

	a := orExit(alloc.New(dev, alloc.WithConf("policy:torch,max_split_size_mb:128,expandable_segments:True")))
	fmt.Println(a.Ineffective())
	fmt.Println(a.Close())
	// Output:
	// alloc: invalid argument: unknown setting "max_split_size": did you mean max_split_size_mb?
	// [expandable_segments has no effect: each segment is one physical allocation, so that it can be registered]
	// <nil>
}

func ExampleWithOOMHandler() {
	var cache *alloc.Scope
	a := orExit(alloc.New(orExit(host.Open(host.Config{})), alloc.WithLimit(64*device.MiB),
		alloc.WithOOMHandler(func(e *alloc.OOMError) (retry bool) {
			fmt.Println("dropping the cache to make room for", e.Requested)
			return cache.Free() == nil
		})))
	cache = a.NewScope("cache")
	orExit(cache.Alloc(48*device.MiB, nil))
	fmt.Println(orExit(a.Alloc(32*device.MiB, nil)).Size())
	fmt.Println(a.Close())
	// Output:
	// dropping the cache to make room for 32 MiB
	// 32 MiB
	// <nil>
}

func ExampleWithDebug() {
	a := orExit(alloc.New(orExit(host.Open(host.Config{})), alloc.WithDebug()))
	b := orExit(a.Alloc(1000, nil))
	if err := a.DefaultStream().Raw().Fill(b.Ptr(), 0, 1024); err != nil {
		log.Fatal(err)
	}

	var stray *alloc.CorruptionError
	if errors.As(a.Check(), &stray) {
		fmt.Println(stray.What, "by", stray.Bytes) // its Error has the stacks
	}
	fmt.Println("leaked:", errors.Is(a.Close(), alloc.ErrLeak))
	// Output:
	// overrun by 24 B
	// leaked: true
}
