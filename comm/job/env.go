package job

import (
	"cmp"
	"hash/fnv"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strconv"
	"strings"
)

// Launcher is what started a job.
type Launcher string

// The launchers that FromEnv knows.
const (
	Launch   Launcher = "segalloc launch"
	Torchrun Launcher = "torchrun"
	OpenMPI  Launcher = "mpirun"
	Slurm    Launcher = "srun"
	// Manual is anything else that sets RANK and WORLD_SIZE.
	Manual Launcher = "RANK and WORLD_SIZE"
)

const (
	maxSize  = 1 << 14
	maxID    = 512
	loopback = "127.0.0.1"
)

// Env is a process's place in a job. Env{Size: 1} is a job of this process alone.
type Env struct {
	Rank, Size int
	// LocalRank and LocalSize count on this machine. LocalSize is 0 if the launcher does not say.
	LocalRank, LocalSize int
	// Master is the host:port where rank 0 awaits the others.
	Master string
	// ID tells jobs apart. It is not a secret.
	ID string
	// Secret, if any rank has one, must be the same on all. It is never sent.
	Secret   Secret
	Launcher Launcher
}

// Secret is a string that does not show when it is printed or logged.
type Secret string

// String hides the secret.
func (s Secret) String() string {
	if s == "" {
		return ""
	}
	return "(hidden)"
}

// GoString hides the secret.
func (s Secret) GoString() string { return strconv.Quote(s.String()) }

// MarshalText hides the secret.
func (s Secret) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// FromEnv reads the variables of the innermost launcher. With none, it returns [ErrNoLauncher].
//
// SEGALLOC_MASTER (host:port) overrides the master's address, SEGALLOC_JOB is added
// to the job's identity, and SEGALLOC_SECRET is the secret.
func FromEnv() (Env, error) { return fromVars(os.Getenv) }

func fromVars(getenv func(string) string) (Env, error) {
	v := &vars{getenv: getenv}
	var env Env
	var host, port string
	switch {
	case v.has("RANK") && v.has("WORLD_SIZE"):
		env, host, port = v.torch()
	case v.has("OMPI_COMM_WORLD_RANK"):
		env, host, port = v.openMPI()
	case v.inSlurmStep():
		env, host, port = v.slurm()
	case v.has("RANK"):
		return Env{}, invalid("RANK is set, but WORLD_SIZE is not")
	default:
		return Env{}, ErrNoLauncher
	}
	if v.err != nil {
		return Env{}, v.err
	}
	if name := v.get("SEGALLOC_JOB"); name != "" {
		env.ID += "/" + name
	}
	env.Secret = Secret(getenv("SEGALLOC_SECRET"))
	if env.Size == 1 || env.Size == env.LocalSize {
		host = loopback
	}
	if env.Master = v.get("SEGALLOC_MASTER"); env.Master == "" {
		if host == "" {
			return Env{}, invalid("%s: set MASTER_ADDR on every rank to the host of rank 0 (with mpirun: -x MASTER_ADDR=HOST)", env.Launcher)
		}
		if host = strings.Trim(host, "[]"); !isHost(host) {
			v.fail("MASTER_ADDR", "a host's name or IP address, with no port")
		}
		if port != "" && !isPort(port) && env.Launcher != Launch {
			v.fail("MASTER_PORT", "from 1 to 65535")
		}
		env.Master = net.JoinHostPort(host, cmp.Or(port, portFor(env.ID)))
	} else if !isAddress(env.Master) {
		v.fail("SEGALLOC_MASTER", "host:port")
	}
	if v.err != nil && env.Size != 1 { // a job of one does not use its master
		return Env{}, v.err
	}
	if err := env.check(); err != nil {
		return Env{}, err
	}
	if env.Launcher == Manual && !v.has("LOCAL_RANK") {
		env.LocalRank = v.localRank(env) % cmp.Or(env.LocalSize, env.Size)
	}
	return env, nil
}

// portFor picks a port below those of torchrun (29400, 29500), Kubernetes and the kernel.
func portFor(id string) string {
	h := fnv.New32a()
	_, _ = h.Write([]byte(id))
	return strconv.Itoa(20000 + int(h.Sum32()%9000))
}

func (e Env) check() error {
	switch {
	case e.Size < 1 || e.Size > maxSize:
		return invalid("a world size of %d is not from 1 to %d", e.Size, maxSize)
	case e.Rank < 0 || e.Rank >= e.Size:
		return invalid("rank %d is outside a world of %d", e.Rank, e.Size)
	case e.LocalSize < 0 || e.LocalSize > e.Size:
		return invalid("a local size of %d does not fit a world of %d", e.LocalSize, e.Size)
	case e.LocalRank < 0 || e.LocalRank >= cmp.Or(e.LocalSize, e.Size):
		return invalid("local rank %d is outside the %d ranks of its machine", e.LocalRank, cmp.Or(e.LocalSize, e.Size))
	case len(e.ID) > maxID:
		return invalid("the job's identity is longer than %d bytes", maxID)
	case e.Size > 1 && !isAddress(e.Master):
		return invalid("the master's address %q is not host:port", e.Master)
	}
	return nil
}

var hostName = regexp.MustCompile(`^[\w.-]+$`)

func isHost(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil || hostName.MatchString(host)
}

func isPort(port string) bool {
	n, err := strconv.ParseUint(port, 10, 16)
	return err == nil && n > 0
}

func isAddress(address string) bool {
	host, port, err := net.SplitHostPort(address)
	return err == nil && isHost(host) && isPort(port)
}

// route returns the master's host and port, and the host to listen on, which is empty for all interfaces.
//
// What a name resolves to is not consulted: on the master itself that may be
// 127.0.1.1, which the other machines cannot reach.
func (e Env) route() (host, port, listen string) {
	host, port, _ = net.SplitHostPort(e.Master)
	if ip, err := netip.ParseAddr(host); err == nil && ip.IsLoopback() {
		return host, port, host
	}
	if name, _, _ := strings.Cut(host, "."); strings.EqualFold(name, "localhost") || e.LocalSize == e.Size {
		return loopback, port, loopback
	}
	return host, port, ""
}
