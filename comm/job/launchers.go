package job

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"
)

// vars reads the environment, and keeps the first mistake that it finds there.
// Each launcher's method returns the master's host and port too, empty where it has none.
// It leaves the identity empty if the launcher sets nothing that tells one launch from another.
type vars struct {
	getenv func(string) string
	err    error
}

func (v *vars) get(name string) string { return strings.TrimSpace(v.getenv(name)) }
func (v *vars) has(name string) bool   { return v.get(name) != "" }

func (v *vars) fail(name, want string) {
	if v.err == nil {
		v.err = invalid("%s is %.80q, but must be %s", name, v.get(name), want)
	}
}

func (v *vars) number(name string) int {
	n, err := strconv.ParseUint(v.get(name), 10, 31)
	if err != nil {
		v.fail(name, "a whole number")
	}
	return int(n)
}

func (v *vars) numberOr(name string, otherwise int) int {
	if !v.has(name) {
		return otherwise
	}
	return v.number(name)
}

// torch reads torchrun's variables, which segalloc launch and others set too.
func (v *vars) torch() (env Env, host, port string) {
	env = Env{
		Rank: v.number("RANK"), Size: v.number("WORLD_SIZE"),
		LocalRank: v.numberOr("LOCAL_RANK", 0), LocalSize: v.numberOr("LOCAL_WORLD_SIZE", 0),
	}
	host, port = v.get("MASTER_ADDR"), v.get("MASTER_PORT")
	switch {
	case v.has("TORCHELASTIC_RUN_ID"): // launch removes it, so torchrun is the inner one
		env.Launcher, env.ID = Torchrun, "torchrun/"+v.get("TORCHELASTIC_RUN_ID")+"/"+port
		// The run id is "none" by default, but no two running jobs have their store at one host and port.
		// Each machine counts only its own failures, so with several the counts differ.
		// There, no worker starts until every agent has stopped its earlier ones.
		if env.LocalSize == env.Size {
			env.ID += "/" + v.get("TORCHELASTIC_RESTART_COUNT") + v.agentName()
		}
		return env, host, "" // torchrun's store has MASTER_PORT
	case v.has("SEGALLOC_LAUNCH_ID"):
		env.Launcher, env.ID = Launch, "launch/"+v.get("SEGALLOC_LAUNCH_ID")
		return env, host, v.get("SEGALLOC_LAUNCH_PORT")
	}
	env.Launcher = Manual
	// A wrapper may have copied the variables from mpirun or srun. One of another size
	// did not start these ranks one for one, and may be around several launches.
	switch size := strconv.Itoa(env.Size); {
	case v.get("OMPI_COMM_WORLD_SIZE") == size:
		env.ID = v.openMPIIdentity()
	case v.has("MPI_LOCALNRANKS") && v.get("PMI_SIZE") == size:
		env.ID = v.hydraIdentity()
	case v.inSlurmStep() && v.get("SLURM_STEP_NUM_TASKS") == size:
		env.ID = v.slurmIdentity()
	}
	return env, host, port
}

var agentDirectory = regexp.MustCompile(`(/[^/]+)/attempt_\d+/\d+/error\.json$`)

// agentName returns a slash and the random name of the torchrun agent's log directory, if it has one.
// That tells a launch from the workers that an earlier launch on the same port has left behind.
func (v *vars) agentName() string {
	if match := agentDirectory.FindStringSubmatch(v.get("TORCHELASTIC_ERROR_FILE")); match != nil {
		return match[1]
	}
	return ""
}

func (v *vars) openMPIIdentity() string {
	if name := cmp.Or(v.get("PMIX_NAMESPACE"), v.get("OMPI_MCA_ess_base_jobid")); name != "" {
		return "mpirun/" + name
	}
	return ""
}

func (v *vars) slurmIdentity() string {
	return "srun/" + v.get("SLURM_JOB_ID") + "." + v.get("SLURM_STEP_ID")
}

// localRank stands in for LOCAL_RANK. A wrapper may have copied RANK from srun or mpirun, and no more.
func (v *vars) localRank(env Env) int {
	for _, outer := range []struct{ rank, localRank string }{
		{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"}, {"PMI_RANK", "MPI_LOCALRANKID"}, {"SLURM_PROCID", "SLURM_LOCALID"},
	} {
		if v.has(outer.rank) && v.has(outer.localRank) && v.number(outer.rank) == env.Rank {
			return v.number(outer.localRank)
		}
	}
	if env.onLoopback() { // the job is on one machine
		return env.Rank
	}
	return 0
}

func (v *vars) openMPI() (env Env, host, port string) {
	return Env{
		Rank: v.number("OMPI_COMM_WORLD_RANK"), Size: v.number("OMPI_COMM_WORLD_SIZE"),
		LocalRank: v.number("OMPI_COMM_WORLD_LOCAL_RANK"), LocalSize: v.number("OMPI_COMM_WORLD_LOCAL_SIZE"),
		ID:       v.openMPIIdentity(),
		Launcher: OpenMPI,
	}, v.get("MASTER_ADDR"), v.get("MASTER_PORT")
}

func (v *vars) hydra() (env Env, host, port string) {
	return Env{
		Rank: v.number("PMI_RANK"), Size: v.number("PMI_SIZE"),
		LocalRank: v.number("MPI_LOCALRANKID"), LocalSize: v.number("MPI_LOCALNRANKS"),
		ID:       v.hydraIdentity(),
		Launcher: Hydra,
	}, v.get("MASTER_ADDR"), v.get("MASTER_PORT")
}

// hydraIdentity makes do without a variable under MPICH, which sets none that names the launch. The ranks
// of one machine each have a socket to the same proxy process, even if a wrapper script is their parent.
func (v *vars) hydraIdentity() string {
	if uuid := v.get("I_MPI_HYDRA_UUID"); uuid != "" {
		return "hydra/" + uuid
	}
	fd, err := strconv.Atoi(v.get("PMI_FD"))
	if err != nil || v.get("MPI_LOCALNRANKS") != v.get("PMI_SIZE") {
		return ""
	}
	if proxy := peerProcess(fd); proxy != 0 {
		return "hydra/" + strconv.Itoa(proxy)
	}
	return ""
}

// unknownLauncher returns [ErrNoLauncher], unless the process is a rank of some MPI launcher. A program
// that runs alone on ErrNoLauncher would then run as many jobs of one rank, and nothing would show it.
func (v *vars) unknownLauncher() error {
	for _, name := range []string{"PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "MV2_COMM_WORLD_RANK"} {
		if v.has(name) {
			return invalid("%s is set by a launcher that is not known here; set RANK and WORLD_SIZE in a wrapper", name)
		}
	}
	return ErrNoLauncher
}

// inSlurmStep reports whether srun started this task. A batch script and salloc's
// shell have SLURM_PROCID and SLURM_NTASKS too, but no step or a reserved one.
func (v *vars) inSlurmStep() bool {
	const firstReserved = 0xfffffff0
	step, err := strconv.ParseUint(v.get("SLURM_STEP_ID"), 10, 32)
	return err == nil && step < firstReserved && v.has("SLURM_PROCID")
}

func (v *vars) slurm() (env Env, host, port string) {
	env = Env{
		Rank: v.number("SLURM_PROCID"), Size: v.number("SLURM_STEP_NUM_TASKS"), LocalRank: v.number("SLURM_LOCALID"),
		ID:       v.slurmIdentity(),
		Launcher: Slurm,
	}
	var ok bool
	if env.LocalSize, ok = tasksOn(v.get("SLURM_STEP_TASKS_PER_NODE"), v.number("SLURM_NODEID")); !ok {
		v.fail("SLURM_STEP_TASKS_PER_NODE", "counts such as 2(x3),1, with one for node SLURM_NODEID")
	}
	if host = v.get("MASTER_ADDR"); host == "" {
		if host, ok = firstHost(v.get("SLURM_STEP_NODELIST")); !ok {
			v.fail("SLURM_STEP_NODELIST", "a node list such as gpu[03-05,9],x")
		}
	}
	return env, host, v.get("MASTER_PORT")
}
