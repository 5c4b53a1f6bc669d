package job

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
)

const (
	sbatch = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_NTASKS=7 SLURM_JOB_NODELIST=gpu[01-05,9],x "
	srun   = sbatch + "SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=gpu[03-05,9],x " +
		"SLURM_PROCID=5 SLURM_NODEID=2 SLURM_LOCALID=1 "
	mpirun = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 " +
		"PMIX_NAMESPACE=prterun-a-9@1 "
	hydra    = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 "
	unnamed  = "RANK=2 WORLD_SIZE=8 MASTER_ADDR=head MASTER_PORT=29500 "
	manual   = unnamed + "SEGALLOC_JOB=x "
	torchrun = unnamed + "LOCAL_RANK=2 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0 "
	launched = unnamed + "LOCAL_RANK=2 LOCAL_WORLD_SIZE=8 SEGALLOC_LAUNCH_ID=abc SEGALLOC_LAUNCH_PORT=4000 SEGALLOC_SECRET=s "
)

// parse reads settings that spaces part. The last of a name counts.
func parse(settings string) (Env, error) {
	values := map[string]string{}
	for setting := range strings.SplitSeq(settings, " ") {
		name, value, _ := strings.Cut(setting, "=")
		values[name] = value
	}
	return fromVars(func(name string) string { return values[name] })
}

func TestLaunchers(t *testing.T) {
	derived := func(host, id string) string { return host + ":" + portFor(id) }
	slurm := Env{5, 7, 1, 2, derived("gpu03", "srun/77.2"), "srun/77.2", "", Slurm}
	torch := Env{2, 8, 2, 4, derived("head", "torchrun/none/29500"), "torchrun/none/29500", "", Torchrun}
	const mpi = "mpirun/prterun-a-9@1"
	for name, c := range map[string]struct {
		settings string
		want     Env
	}{
		"srun":                   {srun, slurm},
		"srun, WORLD_SIZE alone": {srun + "WORLD_SIZE=99", slurm},
		"srun with a master":     {srun + "MASTER_ADDR=::2 MASTER_PORT=5", Env{5, 7, 1, 2, "[::2]:5", "srun/77.2", "", Slurm}},
		"torchrun":               {torchrun, torch},
		"torchrun under srun":    {srun + torchrun, torch},
		"torchrun under launch":  {launched + torchrun + "SEGALLOC_SECRET=", torch},
		"one machine restarted":  {torchrun + "TORCHELASTIC_RESTART_COUNT=1", torch},
		"the only one restarted": {torchrun + "LOCAL_WORLD_SIZE=8 TORCHELASTIC_RESTART_COUNT=1",
			Env{2, 8, 2, 8, derived(loopback, torch.ID+"/1"), torch.ID + "/1", "", Torchrun}},
		"mpirun through srun":        {srun + mpirun + "MASTER_ADDR=a", Env{3, 4, 1, 2, derived("a", mpi), mpi, "", OpenMPI}},
		"mpirun, one machine":        {sbatch + mpirun + "OMPI_COMM_WORLD_LOCAL_SIZE=4", Env{3, 4, 1, 4, derived(loopback, mpi), mpi, "", OpenMPI}},
		"Intel MPI through srun":     {srun + hydra + "I_MPI_HYDRA_UUID=u MASTER_ADDR=a", Env{3, 4, 1, 2, derived("a", "hydra/u"), "hydra/u", "", Hydra}},
		"MPICH":                      {hydra + "SEGALLOC_JOB=x MASTER_ADDR=a MASTER_PORT=5", Env{3, 4, 1, 2, "a:5", "manual/x", "", Hydra}},
		"copied from Intel MPI":      {hydra + unnamed + "I_MPI_HYDRA_UUID=u RANK=3 WORLD_SIZE=4", Env{3, 4, 1, 0, "head:29500", "hydra/u", "", Manual}},
		"srun with PMI":              {srun + "PMI_RANK=5 PMI_SIZE=7", slurm},
		"launch under srun":          {srun + launched, Env{2, 8, 2, 8, "127.0.0.1:4000", "launch/abc", "s", Launch}},
		"manual":                     {manual, Env{2, 8, 0, 0, "head:29500", "manual/x", "", Manual}},
		"manual, on loopback":        {manual + "MASTER_ADDR=localhost", Env{2, 8, 2, 0, "localhost:29500", "manual/x", "", Manual}},
		"manual, with a local rank":  {manual + "MASTER_ADDR=::1 LOCAL_RANK=0", Env{2, 8, 0, 0, "[::1]:29500", "manual/x", "", Manual}},
		"manual, one machine":        {manual + "LOCAL_WORLD_SIZE=8", Env{2, 8, 2, 8, "127.0.0.1:29500", "manual/x", "", Manual}},
		"copied from srun":           {srun + unnamed + "RANK=5 WORLD_SIZE=7", Env{5, 7, 1, 0, "head:29500", "srun/77.2", "", Manual}},
		"copied from mpirun":         {mpirun + unnamed + "RANK=3 WORLD_SIZE=4", Env{3, 4, 1, 0, "head:29500", mpi, "", Manual}},
		"not copied from srun":       {srun + manual, Env{2, 8, 0, 0, "head:29500", "manual/x", "", Manual}},
		"from a CRLF file":           {"RANK=02\r WORLD_SIZE=8\r MASTER_ADDR=[::2]\r MASTER_PORT=5\r SEGALLOC_JOB=x\r", Env{2, 8, 0, 0, "[::2]:5", "manual/x", "", Manual}},
		"manual, with only a secret": {unnamed + "SEGALLOC_SECRET=s\r\n", Env{2, 8, 0, 0, "head:29500", "manual", "s", Manual}},
		"manual, alone":              {"RANK=0 WORLD_SIZE=1 MASTER_PORT=5", Env{0, 1, 0, 0, "127.0.0.1:5", "manual", "", Manual}},
		"overrides":                  {mpirun + "SEGALLOC_MASTER=b:6 SEGALLOC_JOB=x", Env{3, 4, 1, 2, "b:6", mpi + "/x", "", OpenMPI}},
	} {
		got, err := parse(c.settings)
		assert.NoError(t, err, name)
		assert.Equal(t, c.want, got, name)
	}
}

func TestTorchrunsWithTheDefaultRunIDDiffer(t *testing.T) {
	identity := func(settings string) string {
		env, err := parse(torchrun + settings)
		require.NoError(t, err)
		return env.ID
	}
	assert.NotEqual(t, identity(""), identity("MASTER_PORT=29501"))

	const first, second = "TORCHELASTIC_ERROR_FILE=/tmp/torchelastic_a/none_b/attempt_0/", "TORCHELASTIC_ERROR_FILE=/tmp/torchelastic_c/none_d/attempt_0/"
	const alone = " LOCAL_WORLD_SIZE=8"
	assert.NotEqual(t, identity(first+"2/error.json"+alone), identity(second+"2/error.json"+alone), "two launches on one machine and port")
	assert.Equal(t, identity(first+"2/error.json"+alone), identity(first+"3/error.json"+alone), "two ranks of a launch")
	assert.Equal(t, identity(first+"2/error.json"), identity(second+"2/error.json"), "two machines of a launch")
}

// Each rank then sees one GPU, so a program that opens GPU LocalRank needs the 0.
func TestAVirtualLocalRankStaysZero(t *testing.T) {
	env, err := parse(torchrun + "LOCAL_RANK=0 CUDA_VISIBLE_DEVICES=2")
	require.NoError(t, err)
	assert.Equal(t, []int{2, 0, 4}, []int{env.Rank, env.LocalRank, env.LocalSize})
}

func TestDerivedPorts(t *testing.T) {
	ports := map[string]bool{}
	for step := range 20 {
		port := portFor(fmt.Sprint("srun/77.", step))
		assert.Regexp(t, `^2[0-8]\d\d\d$`, port)
		ports[port] = true
	}
	assert.Len(t, ports, 20)
}

func TestNoLauncher(t *testing.T) {
	for _, settings := range []string{"", sbatch, sbatch + "WORLD_SIZE=7 MASTER_ADDR=a", srun + "SLURM_STEP_ID=4294967290"} {
		_, err := parse(settings)
		assert.ErrorIs(t, err, ErrNoLauncher, settings)
	}
}

func TestBadVariables(t *testing.T) {
	for settings, want := range map[string]string{
		"RANK=1":                                 "WORLD_SIZE is not",
		"PMI_RANK=0 PMI_SIZE=2":                  "PMI_RANK is set by a launcher that is not known",
		sbatch + "PMIX_RANK=1":                   "set RANK and WORLD_SIZE",
		srun + hydra + "PMI_RANK= PMI_ID=3":      `PMI_RANK is ""`,
		manual + "RANK=-1":                       `RANK is "-1"`,
		manual + "WORLD_SIZE=8.0":                `WORLD_SIZE is "8.0"`,
		manual + "RANK=8":                        "rank 8 is outside a world of 8",
		manual + "WORLD_SIZE=0":                  "world size of 0",
		manual + "WORLD_SIZE=999999":             "world size of 999999",
		manual + "MASTER_PORT=65536":             `MASTER_PORT is "65536"`,
		manual + "MASTER_PORT=0":                 `MASTER_PORT is "0"`,
		manual + "MASTER_PORT=tcp://192.0.2.1:5": `MASTER_PORT is "tcp:`,
		manual + `MASTER_ADDR="head"`:            "MASTER_ADDR is",
		manual + "MASTER_ADDR=gpu[01-04]":        "MASTER_ADDR is",
		manual + "MASTER_ADDR=a\nb":              "MASTER_ADDR is",
		manual + "MASTER_ADDR=$HEAD":             "MASTER_ADDR is",
		manual + "MASTER_ADDR=head:1":            `MASTER_ADDR is "head:1"`,
		manual + "SEGALLOC_MASTER=head":          `SEGALLOC_MASTER is "head"`,
		manual + "MASTER_ADDR=":                  "set MASTER_ADDR",
		torchrun + "LOCAL_RANK=4":                "local rank 4",
		torchrun + "LOCAL_WORLD_SIZE=9":          "local size of 9",
		unnamed:                                  "set SEGALLOC_JOB",
		unnamed + "SEGALLOC_SECRET=\n":           "set SEGALLOC_JOB",
		srun + unnamed:                           "set SEGALLOC_JOB",
		mpirun + "MASTER_ADDR=a PMIX_NAMESPACE=": "set SEGALLOC_JOB",
		sbatch + mpirun:                          "-x MASTER_ADDR",
		srun + "SLURM_NODEID=4":                  "SLURM_STEP_TASKS_PER_NODE",
		srun + "SLURM_STEP_TASKS_PER_NODE=2(x":   "SLURM_STEP_TASKS_PER_NODE",
		srun + "SLURM_STEP_NODELIST=gpu[1":       "SLURM_STEP_NODELIST",
	} {
		_, err := parse(settings)
		assert.ErrorIs(t, err, alloc.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
}

func TestSlurmLists(t *testing.T) {
	for list, want := range map[string]string{
		"a": "a", "a.b-c,d": "a.b-c", "gpu[03-05,9],x": "gpu03", "x,gpu[1-2]": "x", "r[2,4]n[007-9]-ib": "r2n007-ib",
		"": "", ",a": "", "a[]": "", "a[b]": "", "a[1-]": "", "a]": "",
	} {
		host, ok := firstHost(list)
		assert.Equal(t, want, host, list)
		assert.Equal(t, want != "", ok, list)
	}
	for node, want := range []int{2, 2, 2, 1, 8, 8, 0} {
		tasks, _ := tasksOn("2(x3),1,8(x2)", node)
		assert.Equal(t, want, tasks, node)
	}
}

func TestWhereRanksListen(t *testing.T) {
	for master, want := range map[string]string{
		"127.0.0.1:1": loopback, "127.0.1.1:1": "127.0.1.1", "[::1]:1": "::1", "LocalHost:1": loopback, "localhost.localdomain:1": loopback,
		"head:1": "", "192.0.2.1:1": "",
	} {
		_, _, listen := Env{Size: 2, Master: master}.route()
		assert.Equal(t, want, listen, master)
	}
	host, _, listen := Env{Size: 2, LocalSize: 2, Master: "head:1"}.route()
	assert.Equal(t, []string{loopback, loopback}, []string{host, listen}, "a job on one machine")
}

func TestRanksOnTheMastersMachineAreNotPublishedAsLoopback(t *testing.T) {
	ip := netip.MustParseAddr
	peers := []netip.AddrPort{seenAt(ip("127.0.1.1"), 5), seenAt(ip("192.0.2.2"), 6)}
	assert.Equal(t, []string{"192.0.2.1:5", "192.0.2.2:6"}, locate(peers, ip("192.0.2.1")))
}

func TestTheSecretDoesNotPrint(t *testing.T) {
	env := Env{Secret: "sesame"}
	text, err := json.Marshal(env)
	require.NoError(t, err)
	assert.NotContains(t, fmt.Sprintf("%v %+v %#v %s", env, env, env, text), "sesame")
}
