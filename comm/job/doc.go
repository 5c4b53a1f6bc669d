// Package job starts the processes of a job, and keeps them in touch when some fail.
//
// [FromEnv] reads what a launcher has set. [Join] waits for every rank, and returns
// a [Job], which is a comm.Link. [Form] makes one for ranks that have no launcher.
//
// # Structure
//
// Rank 0 hosts the rendezvous, and hands out every rank's address and a key. From
// then on it is a rank like any other. Ranks send each other messages, one to a
// connection. A message needs no handshake, so the kernel takes it in even for a
// stopped process, and keeps it after the sender has gone. A rank drains those
// messages before it draws a conclusion from silence.
//
// Each rank holds idle connections to about a dozen others. One that finds a port closed, and
// no leave message among its messages, tells everyone that the rank has died. One whose connection
// TCP's keep-alive ends tells everyone that the machine is unreachable. Both fail the
// rank's groups, but only a death or a leave message is proof that the rank has ended.
//
// The lowest member gathers a meeting. With patience, another can take over: see
// [Job.Meet] for the contract, and elect.go for why all agree. majority.go explains why
// [Job.MeetMajority] has one result even in a partition, and lease.go why [Job.Leased] can trust silence.
//
// # Locks
//
// Job.mu guards all that messages change. No I/O is done and no callback runs under it.
package job
