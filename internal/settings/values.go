package settings

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"regexp"
	"strings"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/conf"
)

// longestWait is where longer times are cut off. It is about a year, so that no multiple that the allocator takes of it overflows.
const longestWait = math.MaxInt64 / 256 * time.Nanosecond

func milliseconds(least int64) func(conf.Pair) (time.Duration, error) {
	return func(p conf.Pair) (time.Duration, error) {
		n, err := p.Whole(int64(longestWait / time.Millisecond))
		if err == nil && n < least {
			err = errNotPositive
		}
		return time.Duration(n) * time.Millisecond, err
	}
}

func events(p conf.Pair) (int, error) {
	n, err := p.Whole(math.MaxInt32)
	return int(n), err
}

var errNotPositive = errors.New("it must be more than 0")

var byteCount = regexp.MustCompile(`^\d+B$`)

// sizeIn reads whole MiB. It also reads bytes, as in "1536B", because a snapshot must be able to state any [Torch].
func sizeIn(p conf.Pair) (device.Size, error) {
	unit := device.MiB
	if byteCount.MatchString(p.Value) {
		p.Value = strings.TrimSuffix(p.Value, "B")
		unit = 1
	}
	n, err := p.Whole(int64(largestSize / unit))
	return device.Size(n) * unit, err
}

func mebibytes(p conf.Pair) (device.Size, error) {
	size, err := sizeIn(p)
	if err == nil && size == 0 {
		err = errNotPositive
	}
	return size, err
}

// pinnedBound reads 0 as one byte, since a zero field means no bound.
func pinnedBound(p conf.Pair) (device.Size, error) {
	size, err := sizeIn(p)
	return max(size, 1), err
}

func threshold(p conf.Pair) (float64, error) {
	f, err := p.Fraction()
	if err != nil || f == 0 || f == 1 {
		return 0, errors.New("write a number between 0 and 1")
	}
	return f, nil
}

func powerOfTwo(p conf.Pair) (int, error) {
	n, err := p.Whole(math.MaxInt32)
	if err != nil || bits.OnesCount64(uint64(n)) != 1 {
		return 0, fmt.Errorf("%.40q is not a power of two up to 2^30", p.Value)
	}
	return int(n), nil
}

// divisions reads one number for all sizes, or a list of MiB:number and >:number.
func divisions(p conf.Pair) (buckets [divisionBuckets]int, err error) {
	fill := func(from, to, d int) {
		for i := from; i < to; i++ {
			buckets[i] = d
		}
	}
	if p.List == nil {
		d, err := powerOfTwo(p)
		fill(0, divisionBuckets, d)
		return buckets, err
	}
	last := 0
	for i, item := range p.List {
		d, err := powerOfTwo(item)
		if err != nil && item.Value != "0" {
			return buckets, err
		}
		if item.Key == ">" {
			fill(last+1, divisionBuckets, d)
			continue
		}
		size, err := powerOfTwo(conf.Pair{Value: item.Key})
		if err != nil {
			return buckets, err
		}
		last = divisionBucket(device.Size(size) * device.MiB)
		buckets[last] = d
		if i == 0 {
			fill(0, last, d)
		}
	}
	return buckets, nil
}
