// Package share has what packages ipc and comm/peer both need to map another process's memory: a socket that
// carries descriptors between the processes of one user, and a [Span] that imports segments side by side.
//
// The sockets are in Linux's abstract namespace, so they leave no file behind. They have no permissions either, and anyone
// on the machine can list them. That is why [Converse] checks the user at the other end, and why callers ask for a password.
package share
