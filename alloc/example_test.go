package alloc_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/trace"
)

// orExit stands for a program's own handling of errors.
func orExit[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// A freed block goes back to the cache, and serves the next request on its stream.
func ExampleAllocator_Alloc() {
	a := orExit(alloc.New(orExit(host.Open(host.Config{}))))
	for range 100 {
		b := orExit(a.Alloc(32*device.MiB, nil)) // nil is the default stream
		if err := a.Free(b); err != nil {
			log.Fatal(err)
		}
	}
	stats := a.Stats()
	fmt.Println(stats.Allocation.All.Allocated, "blocks from", stats.Segment.All.Allocated, "segment")
	fmt.Println(a.Close())
	// Output:
	// 100 blocks from 1 segment
	// <nil>
}

func ExampleAllocator_EmptyCache() {
	a := orExit(alloc.New(orExit(host.Open(host.Config{}))))
	if err := a.Free(orExit(a.Alloc(32*device.MiB, nil))); err != nil {
		log.Fatal(err)
	}
	fmt.Println("before:", a.Stats().ReservedBytes.All.Current)
	if err := a.EmptyCache(); err != nil {
		log.Fatal(err)
	}
	fmt.Println("after:", a.Stats().ReservedBytes.All.Current)
	fmt.Println(a.Close())
	// Output:
	// before: 32 MiB
	// after: 0 B
	// <nil>
}

// A block that another stream uses can be freed at once. Its memory waits for that stream.
func ExampleAllocator_RecordStream() {
	a := orExit(alloc.New(orExit(host.Open(host.Config{}))))
	side, b := orExit(a.NewStream()), orExit(a.Alloc(32*device.MiB, nil))
	finish := make(chan struct{})
	kernel := func() error { <-finish; return nil } // it stands for long work on b
	if err := errors.Join(side.Raw().(*host.Stream).Launch(kernel), a.RecordStream(b, side), a.Free(b)); err != nil {
		log.Fatal(err)
	}
	stats := a.Stats()
	fmt.Println(stats.AllocatedBytes.All.Current, "allocated,", stats.ActiveBytes.All.Current, "still in use")
	close(finish)
	fmt.Println(a.Close())
	// Output:
	// 0 B allocated, 32 MiB still in use
	// <nil>
}

func ExampleAllocator_Capture() {
	a := orExit(alloc.New(orExit(host.Open(host.Config{}))))
	s := orExit(a.NewStream())
	out, got := orExit(a.Alloc(4, s)), make([]byte, 4)
	graph := orExit(a.Capture(s, nil, func(*alloc.Graph) error {
		scratch, err := a.Alloc(4, s) // its address is the graph's for as long as that lives
		if err != nil {
			return err
		}
		return errors.Join(s.Fill(scratch, 7), s.Copy(out, scratch), a.Free(scratch))
	}))
	if err := errors.Join(graph.Launch(s), s.Download(context.Background(), got, out), graph.Close()); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d %v\n", got, a.Close())
	// Output: [7 7 7 7] <nil>
}

func ExampleAllocator_Subscribe() {
	a := orExit(alloc.New(orExit(host.Open(host.Config{}))))
	cancel := a.Subscribe(func(e trace.Event) { fmt.Println(e.Action, e.Size) }, trace.SegmentAlloc, trace.SegmentFree)
	if err := errors.Join(a.Free(orExit(a.Alloc(1000, nil))), a.EmptyCache()); err != nil {
		log.Fatal(err)
	}
	cancel()
	fmt.Println(a.Close())
	// Output:
	// segment_alloc 2 MiB
	// segment_free 2 MiB
	// <nil>
}

// A paused pool gives its memory back, and keeps its blocks and their addresses.
func ExamplePool_Pause() {
	ctx := context.Background()
	a := orExit(alloc.New(orExit(host.Open(host.Config{}))))
	weights := orExit(a.NewPool("weights"))
	b, got := orExit(weights.Alloc(5, nil)), make([]byte, 5)
	if err := errors.Join(a.DefaultStream().Upload(b, []byte("hello")), weights.Pause(ctx, alloc.KeepContents)); err != nil {
		log.Fatal(err)
	}
	fmt.Println("reserved while paused:", weights.Stats().ReservedBytes.All.Current)
	if err := errors.Join(weights.Resume(ctx), a.DefaultStream().Download(ctx, got, b)); err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(got), a.Close())
	// Output:
	// reserved while paused: 0 B
	// hello <nil>
}

func ExampleStream_Upload() {
	a := orExit(alloc.New(orExit(host.Open(host.Config{}))))
	s, b := a.DefaultStream(), orExit(a.Alloc(11, nil))
	got := make([]byte, 5)
	if err := errors.Join(s.Upload(b, []byte("hello world")), s.Download(context.Background(), got, orExit(b.Slice(6, 5)))); err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(got), a.Close())
	// Output: world <nil>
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
	// [expandable_segments has no effect: lean and tight have pages of their own, and torch keeps whole segments]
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
