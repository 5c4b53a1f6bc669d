package job

import "github.com/segalloc/segalloc/comm"

// fate is what has become of a rank. Once it is not living, it never changes.
type fate uint8

const (
	living fate = iota
	left        // it has sent its leave message
	died        // its kernel has closed its port
	// unreachable means that its machine has stopped answering. The rank may still run beyond a partition.
	unreachable
)

// ended reports whether there is proof that the rank takes no more part in the job.
func (f fate) ended() bool { return f == left || f == died }

// notice is what followers are told of a rank that has died or is unreachable.
func (f fate) notice(rank int) comm.PeerError {
	notice := comm.PeerError{Member: rank, Died: true, Fault: true}
	if f == unreachable {
		notice.Reason = "it does not answer, and may only be cut off or stopped"
	}
	return notice
}

func (j *Job) fateOf(rank int) fate {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.fates[rank]
}

func (j *Job) gone(rank int) bool    { return j.fateOf(rank) != living }
func (j *Job) hasLeft(rank int) bool { return j.fateOf(rank) == left }

// record sets the fate of a rank that is gone, and reports whether that is news. It needs j.mu.
func (j *Job) record(rank int, f fate) bool {
	if rank >= j.env.Size || rank == j.env.Rank || j.fates[rank] != living {
		return false
	}
	j.fates[rank] = f
	if f == unreachable {
		j.lost = append(j.lost, rank)
		j.lastLoss = j.clock()
	}
	if f != left {
		j.notifyAll(f.notice(rank))
	}
	j.wake()
	return true
}

// hearDeaths takes in what another rank has found.
func (j *Job) hearDeaths(from int, msg message) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.fates[from] == unreachable { // after a partition, it would report this whole side as lost
		return
	}
	for _, rank := range msg.Ranks.list() {
		j.record(rank, died)
	}
	for _, rank := range msg.Lost.list() {
		j.record(rank, unreachable)
	}
}
