//go:build gpu

package nccl_test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/commtest"
	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/internal/gputest"
	"github.com/segalloc/segalloc/comm/job"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
)

const chunk = 32 * device.MiB

// rank is one process of a job, with only what an application has.
type rank struct {
	*gputest.Rank
	lib *nccl.Library
}

func run(t *testing.T, j gputest.Job, scenario func(*rank)) {
	j.Run(t, func(r *gputest.Rank) {
		lib, err := nccl.Load("")
		require.NoError(r, err)
		scenario(&rank{r, lib})
	})
}

// create makes a group that has no link.
func (r *rank) create(options ...comm.Option) *comm.Comm {
	var id nccl.UniqueID
	var err error
	if r.Index == 0 {
		id, err = r.lib.NewUniqueID()
		require.NoError(r, err)
	}
	c, err := r.lib.Create(r.Context(), r.Mem.Hooks, nccl.UniqueID(r.Exchange(id[:])[0]), r.Index, r.Size, options...)
	require.NoError(r, err)
	return c
}

// join makes a job of the ranks, and a group of the job.
func (r *rank) join(options ...comm.Option) *comm.Comm {
	var address string
	if r.Index == 0 {
		l, err := new(net.ListenConfig).Listen(r.Context(), "tcp", "127.0.0.1:0")
		require.NoError(r, err)
		address = l.Addr().String()
		require.NoError(r, l.Close())
	}
	j, err := job.Join(r.Context(), job.Env{Rank: r.Index, Size: r.Size, Master: string(r.Exchange([]byte(address))[0]), ID: "test", Secret: "test"})
	require.NoError(r, err)
	r.Cleanup(func() { assert.NoError(r, j.Close()) })
	c, err := r.lib.Join(r.Context(), r.Mem.Hooks, j, options...)
	require.NoError(r, err)
	return c
}

func TestGPUConformance(t *testing.T) {
	for name, setup := range map[string]struct {
		size   int
		linked bool // without, children are made through NCCL, and only the abort flag tells of an abort
		option comm.Option
	}{"2processes": {size: 2}, "2inline": {2, true, comm.Inline()}, "4processes": {size: 4, linked: true}} {
		t.Run(name, func(t *testing.T) {
			run(t, gputest.Job{Layout: gputest.Processes, Size: setup.size, Timeout: 150 * time.Second}, func(r *rank) {
				create := r.create
				if setup.linked || !r.Shared {
					create = r.join
				}
				c := create(comm.WithTimeout(20*time.Second), setup.option)
				commtest.Run(r.T, c)
				require.NoError(r, c.Close(r.Context()))
				stats := r.Mem.Hooks.Stats()
				if r.lib.CanRevoke() { // otherwise an abort takes some with it
					assert.Equal(r, stats.Registrations, stats.Deregistrations)
				}
				r.Note("%d registrations, %d 'IPC reuse buffer' lines", stats.Registrations, strings.Count(r.NCCLLog(), "IPC reuse buffer"))
			})
		})
	}
}

// gatherMembers all-gathers each member's number, and checks what an operation that succeeds has brought.
func (r *rank) gatherMembers(c *comm.Comm, send, recv alloc.Block, issued func()) error {
	require.NoError(r, errors.Join(r.Stream.Fill(recv, 0), r.Stream.Fill(send, byte(1+r.Index))))
	w, err := c.AllGather(r.Context(), send, recv, r.Stream)
	if err != nil {
		return err
	}
	issued()
	if err := w.Wait(r.Context()); err != nil {
		return err
	}
	got := make([]byte, recv.Size())
	require.NoError(r, r.Stream.Download(r.Context(), got, recv))
	for rank, member := range c.Members() {
		require.Equal(r, int(send.Size()), bytes.Count(got[rank*int(send.Size()):][:send.Size()], []byte{byte(1 + member)}), "from rank %d", member)
	}
	return nil
}

func TestGPUKilledRank(t *testing.T) {
	const timeout = 4 * time.Second
	for _, c := range []struct {
		size, victim int
		linked       bool
	}{{2, 0, true}, {2, 1, false}, {4, 0, true}, {4, 3, true}} {
		t.Run(fmt.Sprintf("rank%dof%d", c.victim, c.size), func(t *testing.T) {
			run(t, gputest.Job{Layout: gputest.Processes, Size: c.size, Killed: []int{c.victim}, Timeout: time.Minute}, func(r *rank) {
				create := r.create
				if c.linked {
					create = r.join
				}
				group := create(comm.WithTimeout(timeout))
				send, recv := r.Alloc(chunk), r.Alloc(device.Size(c.size)*chunk)
				second, err := group.Split(r.Context(), 0, 0) // its work queues behind the first's
				require.NoError(r, err)
				require.NoError(r, second.Barrier(r.Context(), r.Stream))
				var issued time.Time
				for step := 0; err == nil; step++ {
					require.Less(r, step, 5, "an all-gather went on without the victim")
					err = r.gatherMembers(group, send, recv, func() {
						if issued = time.Now(); step == 2 && r.Index == c.victim {
							require.NoError(r, syscall.Kill(os.Getpid(), syscall.SIGKILL))
						}
						if _, err := second.Batch(r.Context(), r.Stream, comm.Op{Kind: comm.Barrier}); err != nil {
							assert.ErrorIs(r, err, comm.ErrAborted)
						}
					})
				}
				failed := time.Now()
				var aborted *comm.AbortError
				require.ErrorAs(r, err, &aborted)
				<-group.Done()
				r.Note("failed %v after the call, aborted %v later: %v", failed.Sub(issued).Round(time.Millisecond), time.Since(failed).Round(time.Millisecond), aborted.Cause)
				assert.Empty(r, group.Segments())
				<-second.Done()
				assert.ErrorIs(r, second.Err(), comm.ErrAborted)
				assert.Empty(r, second.Segments())
				if stats := r.Mem.Hooks.Stats(); r.lib.CanRevoke() {
					assert.Equal(r, stats.Registrations, stats.Deregistrations)
					assert.NotContains(r, r.NCCLLog(), "Cleanup buffer")
				}
				r.Free(send, recv)

				survivors := slices.Delete(group.Members(), c.victim, c.victim+1)
				if c.linked {
					group, err = group.Regroup(r.Context())
				} else {
					var id nccl.UniqueID
					id, err = r.lib.NewUniqueID()
					require.NoError(r, err)
					group, err = r.lib.Create(r.Context(), r.Mem.Hooks, id, 0, 1, comm.WithMembers(r.Index))
				}
				require.NoError(r, err)
				require.Equal(r, survivors, group.Members())
				send, recv = r.Alloc(chunk), r.Alloc(device.Size(group.Size())*chunk)
				for range 3 {
					require.NoError(r, r.gatherMembers(group, send, recv, func() {}))
				}
				require.NoError(r, group.Close(r.Context()))
				r.Note("going on as rank %d of %d, %v after the failure", group.Rank(), group.Size(), time.Since(failed).Round(time.Millisecond))
			})
		})
	}
}

// The second rank skips an all-gather, and either waits or goes on to the barrier after it.
func TestGPUHangNamesASkippedCall(t *testing.T) {
	for _, c := range []struct {
		size   int
		goesOn bool
	}{{2, false}, {4, false}, {4, true}} {
		t.Run(fmt.Sprint(c.size, "ranks-", c.goesOn), func(t *testing.T) {
			run(t, gputest.Job{Layout: gputest.Processes, Size: c.size, Timeout: time.Minute, After: func(dir string) {
				report := hang(t, filepath.Join(dir, "dumps"))
				first, _, _ := strings.Cut(report, "\n")
				assert.Regexp(t, `^(absent|mismatch): .*rank 1 (never|skipped)`, first)
				t.Log(report)
			}}, func(r *rank) {
				group := r.join(comm.WithName("data"), comm.WithTimeout(4*time.Second))
				send, recv := r.Alloc(chunk), r.Alloc(device.Size(c.size)*chunk)
				require.NoError(r, r.gatherMembers(group, send, recv, func() {}))
				require.NoError(r, group.Barrier(r.Context(), r.Stream))
				var err error
				if r.Index != 1 {
					_, err = group.AllGather(r.Context(), send, recv, r.Stream)
				}
				if err == nil && (r.Index != 1 || c.goesOn) {
					err = group.Barrier(r.Context(), r.Stream)
					assert.ErrorIs(r, err, comm.ErrAborted)
				}
				<-group.Done()
				r.Note("%v", group.Err())
				assert.Empty(r, group.Segments())
				r.Barrier()
			})
		})
	}
}

func TestGPUHangSpotsRanksThatDisagreeOnTheOrder(t *testing.T) {
	run(t, gputest.Job{Layout: gputest.Processes, Timeout: time.Minute, After: func(dir string) {
		report := hang(t, filepath.Join(dir, "dumps"))
		assert.Regexp(t, `^order: `, report)
		t.Log(report)
	}}, func(r *rank) {
		first := r.join(comm.WithName("data"), comm.WithTimeout(4*time.Second))
		second, err := first.Split(r.Context(), 0, 0, comm.WithName("tensor"))
		require.NoError(r, err)
		groups := []*comm.Comm{first, second}
		for _, c := range groups {
			require.NoError(r, c.Barrier(r.Context(), r.Stream))
		}
		if r.Index == 1 {
			slices.Reverse(groups)
		}
		var works []*comm.Work
		for _, c := range groups {
			w, err := c.Batch(r.Context(), r.Stream, comm.Op{Kind: comm.Barrier})
			require.NoError(r, err)
			works = append(works, w)
		}
		assert.ErrorIs(r, errors.Join(works[0].Wait(r.Context()), works[1].Wait(r.Context())), comm.ErrAborted)
		for _, c := range groups {
			require.NoError(r, c.Abort(r.Context()))
			assert.Empty(r, c.Segments())
		}
		r.Barrier()
	})
}

// hang returns what the dumps in dir say, which must be that something is wrong.
func hang(t *testing.T, dir string) string {
	files, err := filepath.Glob(filepath.Join(dir, "*.json"))
	require.NoError(t, err)
	var dumps []*flight.Dump
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		dump, err := flight.Read(bytes.NewReader(text))
		require.NoError(t, err)
		dumps = append(dumps, dump)
	}
	report := flight.Analyze(dumps...)
	assert.NotEmpty(t, report.Findings)
	return report.String()
}
