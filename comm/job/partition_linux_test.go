package job

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
)

const (
	insideVariable = "SEGALLOC_TEST_IN_NAMESPACE"
	// These are the addresses of the test's network namespace and of its child's.
	nearAddress, farAddress = "10.0.0.1", "10.0.0.2"
)

// inNamespace reports whether the test is in a network namespace of its own.
// If it is not, inNamespace runs the test again in one, with a home of its own.
func inNamespace(t *testing.T) bool {
	if os.Getenv(insideVariable) != "" {
		return true
	}
	isolated := func(name string, args ...string) ([]byte, error) {
		cmd := exec.CommandContext(t.Context(), name, args...)
		cmd.Env = append(os.Environ(), insideVariable+"=1", "HOME="+t.TempDir())
		cmd.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
		}
		return cmd.CombinedOutput()
	}
	if out, err := isolated("sh", "-c", "ip link add name near type veth peer name far && ip link add name switch type bridge"); err != nil {
		t.Skipf("cannot make a network namespace with a veth pair and a bridge: %v: %s", err, out)
	}
	out, err := isolated(os.Args[0], "-test.v", "-test.run=^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
	return false
}

func ip(t *testing.T, commands ...string) {
	t.Helper()
	for _, command := range commands {
		out, err := exec.Command("ip", strings.Fields(command)...).CombinedOutput()
		require.NoError(t, err, "ip %s: %s", command, out)
	}
}

// startOnTwoMachines starts a job of four. The lone rank is a process in a further
// namespace, behind the interface "near". The ranks take their secret from the home.
func startOnTwoMachines(t *testing.T, lone int) ([]*Job, process) {
	master := nearAddress + ":29500"
	if lone == 0 {
		master = farAddress + ":29500"
	}
	const script = `read wired && ip link set lo up && ip address add ` + farAddress + `/24 dev far && ip link set far up && exec "$@"`
	cmd := exec.CommandContext(t.Context(), "sh", "-c", script, "sh", os.Args[0], asRank)
	cmd.Env = append(os.Environ(), fmt.Sprint("RANK=", lone), "WORLD_SIZE=4", "SEGALLOC_MASTER="+master, "SEGALLOC_JOB=test", "SEGALLOC_SECRET=")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	p := startProcess(t, cmd)
	ip(t, "link set lo up",
		"link add name switch address 02:00:00:00:00:01 type bridge", "address add "+nearAddress+"/24 dev switch", "link set switch up",
		"link add name near type veth peer name far netns "+strconv.Itoa(cmd.Process.Pid), "link set near master switch up")
	p.say(t, "wired")
	var envs []Env
	for rank := range 4 {
		if rank != lone {
			envs = append(envs, Env{Rank: rank, Size: 4, Master: master, ID: "manual/test"})
		}
	}
	return joinAll(t, envs), p
}

func TestAPartitionLeavesOneSideRunning(t *testing.T) {
	t.Parallel()
	for name, lone := range map[string]int{"host_alone": 0, "host_with_the_majority": 3} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if !inNamespace(t) {
				return
			}
			jobs, p := startOnTwoMachines(t, lone)
			everyone := []int{0, 1, 2, 3}
			majority := slices.Delete(slices.Clone(everyone), lone, lone+1)
			untilLeased(t, jobs[1], everyone...)

			ip(t, "link set near nomaster") // both ends stay up, and packets vanish
			waits := majoritySoon(bounded(t), jobs, forever)
			p.say(t, "announce majority")
			require.Equal(t, "announced", p.line(t))
			leased, _ := jobs[1].Leased(everyone)
			assert.False(t, leased, "a lease on a rank that has aborted")
			assert.Contains(t, p.line(t), comm.ErrNoMajority.Error())
			allGet(t, majority, waits)
			untilLeased(t, jobs[1], majority...)

			// That the majority has ended since does not make the lone rank a second successor.
			for _, j := range jobs {
				j.halt()
			}
			ip(t, "link set near master switch")
			p.say(t, "majority")
			assert.Contains(t, p.line(t), comm.ErrNoMajority.Error())
		})
	}
}

func TestBeyondLoopback(t *testing.T) {
	t.Parallel()
	if !inNamespace(t) {
		return
	}
	ip(t, "link set lo up", "address add "+nearAddress+"/32 dev lo")
	jobs := results(t, formSoon(t, 2, netip.MustParseAddr(nearAddress)))
	allGet(t, []int{0, 1}, meetSoon(bounded(t), jobs, 0))
	for _, address := range append(slices.Clone(jobs[0].peers), jobs[0].Env().Master) {
		_, err := dial(t.Context(), strings.Replace(address, nearAddress, loopback, 1))
		assert.ErrorIs(t, err, syscall.ECONNREFUSED, "a formed job listens at another address")
	}

	require.NoError(t, os.Unsetenv("HOME"))
	_, err := Join(bounded(t), Env{Size: 2, Master: nearAddress + ":29500"})
	assert.ErrorContains(t, err, "needs a secret")
}
