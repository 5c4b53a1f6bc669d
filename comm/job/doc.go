// Package job connects the processes of a job, and keeps them in touch when some fail. It is experimental.
//
// [FromEnv] reads what a launcher has set, and has the table of launchers. [Join] waits for every rank, and returns a [Job],
// which is the [comm.Link] through which ranks form groups and hear of failures. [Form] makes one for ranks that have no launcher.
//
// # Network
//
// A job on one machine listens on loopback only, as does one whose master is a loopback address or localhost. Any other
// listens on all interfaces, even if the master's name resolves to 127.0.1.1 there. Rank 0 listens at the master's
// port, and every rank at an ephemeral port, which all the others must be able to reach.
//
// Ranks prove that they know the job's secret, by challenge and response. Traffic is neither encrypted nor
// protected against change, so whoever can read or alter it on the network can act as a rank.
//
// # Failures
//
// After Join no rank is special: any may die, rank 0 included.
//
//	a rank that          Follow reports          Meet without     Meet with patience,  is known to
//	                                             patience         and MeetMajority     have ended
//
//	is killed, or exits  its death, at once      fails, and       go on without it     yes
//	without Close                                names it
//
//	loses its machine,   its death, after 15 s   fails, and       go on without it     no
//	or is cut off        of TCP keep-alive       names it
//
//	calls Close          nothing                 fails, and       go on without it     yes
//	                                             names it
//
//	is stopped or slow   nothing, unless it      waits for its    wait, then go on;    no
//	                     holds up a lease        context          it gets ErrLate
//
// Each further machine that is lost at the same time can add 15 seconds. Stopped ranks add half a second to Close.
//
// A rank that aborts a group calls [Job.Announce] first, and [Job.Leased] tells a member that it has missed no such notice.
//
// # Limits
//
//   - A job has up to 16,384 ranks, and a meeting takes [MaxData] bytes from each. The leader sends all the data to every member.
//   - A rank holds two or three dozen idle connections at most. Close and Announce make a short one to each rank that they concern.
//   - A rank keeps two counts for each different key that it gives to Meet, since they pair its calls with the others'. So
//     use a key again, rather than a new one in each step. It also keeps a record of each majority meeting, and of each meeting that it has missed.
//   - In a job of more than nine, a rank is watched by the eight before it and a few further off. While all of those are stopped,
//     its death is not reported, and shows only as a group's timeout or a lease that is not renewed.
//   - A firewall that answers for a living rank with a TCP reset makes it look as if it had ended, so both sides of such a cut can go on.
//   - A stopped rank's messages wait in its listen backlog (net.core.somaxconn: 4,096 on Linux). Once that is full, it can miss that
//     it was left out, or take a rank that left for dead. Just after a machine is lost, it can then be taken for lost too, with its machine.
//
// # What has run
//
// The package has run only on Linux, and only on one machine, with up to 256 processes. The real launchers were torchrun 2.14
// (one and two agents, with restarts), Open MPI 5.0, MPICH 5.0 and Slurm 22.05 (three nodes on one machine). A partition was made
// between two network namespaces, and lost machines were imitated by failing dials. Intel MPI, and the nesting of a launcher in
// Slurm, are tested only against written-out variables. The secret's file has not been tried on NFS.
//
// # Structure
//
// Rank 0 hosts the rendezvous, and hands out every rank's address and a key. From then on it is a rank like any
// other. Ranks send each other messages, one to a connection. A message needs no handshake, so the kernel takes it
// in even for a stopped process, and keeps it after the sender has gone. A rank drains, that is, reads all the
// messages that have reached its machine, before it draws a conclusion from silence.
//
// Each rank holds idle connections to about a dozen others. One that finds a port closed, and no leave message from
// that rank, tells everyone that the rank has died. One whose connection TCP's keep-alive ends tells everyone that the
// machine is unreachable. Both fail the rank's groups, but only a death or a leave message is proof that the rank has ended.
//
// A meeting is an all-gather between hosts, which the lowest member leads. With patience, which is how long it waits for
// a living rank, another can take over: see [Job.Meet] for the contract, and elect.go for why all agree. majority.go explains
// why [Job.MeetMajority] has one result even in a partition, and lease.go why [Job.Leased] can trust silence.
//
// Job.mu guards all that messages change. No I/O is done and no callback runs under it.
package job
