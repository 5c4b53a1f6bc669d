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
	// Hydra is the mpirun of MPICH and of Intel MPI.
	Hydra Launcher = "mpiexec.hydra"
	Slurm Launcher = "srun"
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
	// LocalRank is for choosing a GPU, and need not be unique: with torchrun's
	// virtual local rank, it is 0 on every rank, and each rank sees only its own GPU.
	LocalRank, LocalSize int
	// Master is the host:port where rank 0 awaits the others.
	Master string
	// ID tells jobs apart. It is not a secret.
	ID string
	// Secret must be the same on all ranks, which prove that they know it without sending it.
	// If it is empty, [Join] takes it from ~/.segalloc/secret, which it makes if need be.
	Secret Secret
	// Launcher is what FromEnv has recognised. Join does not use it.
	Launcher Launcher
}

// FromEnv reads the variables of the innermost launcher. With none, it returns [ErrNoLauncher].
// A malformed variable is an error that names it, and matches alloc.ErrInvalid.
//
// # Launchers
//
// The first row that matches counts, so torchrun or mpirun under srun is read as the inner one.
//
//	launcher          recognised by                          rank 0's host            its port
//	torchrun          RANK, WORLD_SIZE, TORCHELASTIC_RUN_ID  MASTER_ADDR              derived
//	segalloc launch   RANK, WORLD_SIZE, SEGALLOC_LAUNCH_ID   127.0.0.1                reserved by launch
//	any other         RANK, WORLD_SIZE                       MASTER_ADDR              MASTER_PORT, or derived
//	Open MPI          OMPI_COMM_WORLD_RANK                   MASTER_ADDR              MASTER_PORT, or derived
//	MPICH, Intel MPI  MPI_LOCALNRANKS                        MASTER_ADDR              MASTER_PORT, or derived
//	Slurm             SLURM_STEP_ID, SLURM_PROCID            MASTER_ADDR, or else     MASTER_PORT, or derived
//	                                                         the step's first node
//
// A job on one machine needs no MASTER_ADDR. A derived port is a hash of the identity, from 20000 to 28999; if it is
// taken, rank 0 fails and says so. Under torchrun the port is always derived, since torchrun's store has MASTER_PORT.
//
// A batch script or salloc shell with no srun has no launcher, whatever SLURM_NTASKS says. A process that another
// MPI launcher has started gets an error, and needs a wrapper that sets RANK and WORLD_SIZE.
//
// With RANK and no LOCAL_RANK, the local rank is that of srun or mpirun if RANK is theirs,
// the rank if the job is on loopback, and otherwise 0.
//
// Three variables of segalloc's own apply under any launcher:
//
//	SEGALLOC_MASTER  host:port for rank 0, in place of the above
//	SEGALLOC_JOB     is added to the identity
//	SEGALLOC_SECRET  a long random string; see [Env.Secret]
//
// # Identity
//
// Ranks join only a job of their own identity.
//
//	torchrun         its run id and its store's port; on one machine, also the
//	                 restart count and the random name of its log directory
//	segalloc launch  random
//	Open MPI         the namespace
//	Intel MPI        I_MPI_HYDRA_UUID
//	MPICH            on one Linux machine, the process that started the ranks; otherwise none
//	Slurm            the job and the step
//	any other        that of an mpirun or srun around it with WORLD_SIZE tasks; otherwise none
//
// Without one, FromEnv fails unless SEGALLOC_JOB or SEGALLOC_SECRET is set. Give each launch its own value.
//
// On several machines, torchrun's default run id is the same for a launch and for workers that an earlier one has left
// at the same host and port. If such a worker takes a rank's place, the new one gets [ErrRefused]. --rdzv-id avoids that.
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
	case v.has("MPI_LOCALNRANKS"): // Hydra may itself run under srun, with one task a machine.
		env, host, port = v.hydra()
	case v.inSlurmStep():
		env, host, port = v.slurm()
	case v.has("RANK"):
		return Env{}, invalid("RANK is set, but WORLD_SIZE is not")
	default:
		return Env{}, v.unknownLauncher()
	}
	if v.err != nil {
		return Env{}, v.err
	}
	env.Secret = parseSecret(getenv("SEGALLOC_SECRET"))
	anonymous := env.ID == "" && !v.has("SEGALLOC_JOB") && env.Secret == ""
	env.ID = cmp.Or(env.ID, "manual")
	if name := v.get("SEGALLOC_JOB"); name != "" {
		env.ID += "/" + name
	}
	if env.Size == 1 || env.Size == env.LocalSize {
		host = loopback
	}
	if env.Master = v.get("SEGALLOC_MASTER"); env.Master == "" {
		if host == "" {
			return Env{}, invalid("%s: set MASTER_ADDR on every rank to the host of rank 0 (with Open MPI's mpirun: -x MASTER_ADDR=HOST)", env.Launcher)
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
	if anonymous && env.Size > 1 {
		return Env{}, invalid("%s: nothing tells this job from another; set SEGALLOC_JOB on every rank to a name that no other launch has, or use segalloc launch", env.Launcher)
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
	if err := e.checkRanks(); err != nil {
		return err
	}
	switch {
	case len(e.ID) > maxID:
		return invalid("the job's identity is longer than %d bytes", maxID)
	case e.Size > 1 && !isAddress(e.Master):
		return invalid("the master's address %q is not host:port", e.Master)
	}
	return nil
}

func (e Env) checkRanks() error {
	switch {
	case e.Size < 1 || e.Size > maxSize:
		return invalid("a world size of %d is not from 1 to %d", e.Size, maxSize)
	case e.Rank < 0 || e.Rank >= e.Size:
		return invalid("rank %d is outside a world of %d", e.Rank, e.Size)
	case e.LocalSize < 0 || e.LocalSize > e.Size:
		return invalid("a local size of %d does not fit a world of %d", e.LocalSize, e.Size)
	case e.LocalRank < 0 || e.LocalRank >= cmp.Or(e.LocalSize, e.Size):
		return invalid("local rank %d is outside the %d ranks of its machine", e.LocalRank, cmp.Or(e.LocalSize, e.Size))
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

// onLoopback reports whether the ranks listen only on loopback.
func (e Env) onLoopback() bool {
	_, _, listen := e.route()
	return listen != ""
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
