package dumpdir

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// directory is the dumps in a directory, and a clock.
type directory struct {
	dumps []dump
	now   time.Duration
}

const latestKept = 3

// job describes one failure. Each host has eight ranks, and a clock that is ahead of the last host's by skew.
type job struct {
	name          string
	ranks, groups int
	skew          time.Duration
}

// fail starts a job, and has its groups dump one after another. Each rank prunes.
func (d *directory) fail(j job) {
	began := d.now
	for rank := range j.ranks {
		ahead := time.Duration(rank/8) * j.skew
		var at stamp
		for group := range j.groups {
			d.now += time.Microsecond
			at = stamp{Began: int64(began + ahead), Written: int64(d.now + ahead), Host: uint16(rank / 8)}
			d.dumps = append(d.dumps, dump{fmt.Sprint(j.name, " ", rank, " ", group), at})
		}
		for _, gone := range surplus(slices.Clone(d.dumps), at, latestKept) {
			d.dumps = slices.DeleteFunc(d.dumps, func(other dump) bool { return other == gone })
		}
	}
	d.now += time.Microsecond
}

func (d *directory) crashLoop(name string, times int) {
	for i := range times {
		d.fail(job{name: fmt.Sprint(name, i), ranks: 2, groups: 1})
	}
}

func (d *directory) countByJob() map[string]int {
	counts := map[string]int{}
	for _, each := range d.dumps {
		counts[strings.Fields(each.name)[0]]++
	}
	return counts
}

func TestTheFirstAndTheLatestFailuresStay(t *testing.T) {
	var d directory
	d.crashLoop("old", 100)
	assert.Equal(t, map[string]int{"old0": 2, "old97": 2, "old98": 2, "old99": 2}, d.countByJob())
	d.now += 2 * recent
	d.crashLoop("new", 100)
	assert.Equal(t, map[string]int{"old0": 2, "new0": 2, "new97": 2, "new98": 2, "new99": 2}, d.countByJob())
}

func TestTheFailureOfALargeJobStaysWhole(t *testing.T) {
	for _, skew := range []time.Duration{0, clockSkew / 100, -clockSkew / 100} {
		var d directory
		d.crashLoop("before", 10)
		d.now += time.Hour
		d.fail(job{"large", 512, 4, skew})
		assert.Equal(t, 2048, d.countByJob()["large"], skew)
		d.now += time.Hour
		d.crashLoop("after", 10)
		assert.Equal(t, map[string]int{"before0": 2, "large": 2048, "after7": 2, "after8": 2, "after9": 2}, d.countByJob(), skew)
	}
}

func TestAJobOnManyHostsThatKeepsFailingIsBounded(t *testing.T) {
	var d directory
	for i := range 10 {
		d.fail(job{fmt.Sprint("run", i), 32, 2, time.Second})
		d.now += 2 * clockSkew
	}
	assert.Equal(t, map[string]int{"run0": 64, "run7": 64, "run8": 64, "run9": 64}, d.countByJob())
}

func TestASourceRemovesNothingThatWasWrittenInItsLifetime(t *testing.T) {
	var dumps []dump
	for i := range int64(10) {
		dumps = append(dumps, dump{fmt.Sprint(i), stamp{Began: 10 * i, Written: 10*i + 5}})
	}
	assert.Equal(t, []dump{dumps[2], dumps[1]}, surplus(dumps, stamp{Began: 30, Written: 100}, latestKept))
}

func TestOnlyOurAutomaticDumpsAreRemoved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		var kept []string
		create := func(path string) string {
			require.NoError(t, os.WriteFile(path, nil, 0o600))
			return path
		}
		for i := range 10 {
			time.Sleep(time.Second)
			s := Source{Dir: dir, Kind: "flight", Began: time.Now(), Latest: 1}
			path := create(s.NewPath("segalloc-g-rank0", "json"))
			if i == 0 || i == 9 {
				kept = append(kept, path)
			}
			otherKind := Source{Dir: dir, Kind: "oom", Began: s.Began}
			userID++
			otherUser := s.NewPath("segalloc-g-rank0", "json")
			userID--
			link := s.NewPath("segalloc-g-rank0", "json")
			require.NoError(t, os.Symlink(path, link))
			kept = append(kept, link, create(otherUser), create(otherKind.NewPath("segalloc-g-rank0", "json")),
				create(path+".gz"), create(strings.Replace(path, "-g-", "-mine-", 1)), create(fmt.Sprint(dir, "/segalloc-g-rank", i, ".json")))
			require.NoError(t, s.Prune())
		}
		left, err := filepath.Glob(dir + "/*")
		require.NoError(t, err)
		assert.ElementsMatch(t, kept, left)
	})
}
