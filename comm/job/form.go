package job

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/segalloc/segalloc/comm/internal/route"
)

// invitationSize is how many bytes each rank hands to Form's all-gather.
const invitationSize = 256

// invitation is what rank 0 tells the others in Form. It travels as JSON, padded with spaces.
type invitation struct {
	Master  netip.AddrPort `json:",omitzero"`
	ID      string         `json:",omitzero"`
	Secret  string         `json:",omitzero"`
	Failure []byte         `json:",omitzero"` // why rank 0 cannot listen
}

// Form makes a job of ranks that have no launcher, but have an all-gather that they trust with a
// secret, such as MPI's. Rank 0 passes its port, and a random identity and secret, through it.
// Every rank calls it. It calls allGather once, with 256 bytes, and expects each rank's in the order of ranks.
//
// Rank 0 listens only at the address at, which the others ignore: each listens only at the address from
// which it reaches rank 0. Form reads no environment variable or file. It waits as [Join] does.
//
// Closing the job takes about a second at most, whatever has become of the other ranks.
func Form(ctx context.Context, rank, size int, at netip.Addr, allGather func(ctx context.Context, mine []byte) ([][]byte, error)) (*Job, error) {
	env := Env{Rank: rank, Size: size}
	if err := env.checkRanks(); err != nil {
		return nil, err
	}
	ctx, cancel := withDefaultDeadline(ctx)
	defer cancel()

	var masterListener net.Listener
	var mine invitation
	var listenErr error
	if rank == 0 {
		masterListener, mine, listenErr = invite(at)
	}
	first, err := exchangeInvitations(ctx, mine, size, allGather)
	if listenErr != nil {
		return nil, fmt.Errorf("job: rank 0 cannot listen: %w", listenErr)
	}
	var j *Job
	if err == nil {
		env.Master, env.ID, env.Secret = first.Master.String(), first.ID, Secret(first.Secret)
		j = newJob(env)
		j.leaveLimit = 2*answerWait + time.Duration(size)*100*time.Microsecond
		j.masterListener = masterListener
		j.listenAt, err = addressTowards(first.Master, rank)
	}
	if err == nil && size > 1 {
		err = j.join(ctx)
	}
	if masterListener != nil && (err != nil || size == 1) {
		_ = masterListener.Close()
	}
	if err != nil {
		if j != nil {
			j.halt()
		}
		return nil, err
	}
	return j, nil
}

// invite opens rank 0's port. If it fails, the invitation says why.
func invite(at netip.Addr) (net.Listener, invitation, error) {
	const maxFailure = 160 // which fits an invitation, in base64
	var l net.Listener
	err := invalid("%v is not the address of one interface", at)
	if at = at.Unmap(); at.IsValid() && !at.IsUnspecified() {
		l, err = listen(at.String(), "0")
	}
	if err != nil {
		text := err.Error()
		return nil, invitation{Failure: []byte(text[:min(len(text), maxFailure)])}, err
	}
	return l, invitation{Master: netip.AddrPortFrom(at, addressOf(l.Addr()).Port()), ID: "formed/" + rand.Text(), Secret: rand.Text()}, nil
}

// exchangeInvitations returns rank 0's invitation.
func exchangeInvitations(ctx context.Context, mine invitation, size int, allGather func(context.Context, []byte) ([][]byte, error)) (first invitation, err error) {
	text, _ := json.Marshal(mine) // no field can fail
	all, err := allGather(ctx, fmt.Appendf(nil, "%-*s", invitationSize, text))
	switch {
	case err != nil:
		return first, fmt.Errorf("job: forming: %w", err)
	case len(all) != size:
		return first, invalid("the all-gather returned %d parts for %d ranks", len(all), size)
	case json.Unmarshal(all[0], &first) != nil:
	case first.Failure != nil:
		return first, fmt.Errorf("job: rank 0 cannot listen: %s", printable(string(first.Failure)))
	case first.Master.IsValid() && first.Secret != "":
		return first, nil
	}
	return first, errors.New("job: the all-gather did not return rank 0's part first")
}

// addressTowards returns this rank's address on the way to the master, which is the one that its peers are given.
func addressTowards(master netip.AddrPort, rank int) (string, error) {
	if rank == 0 || master.Addr().IsLoopback() {
		return master.Addr().String(), nil
	}
	local, err := route.LocalAddress(master)
	if err != nil {
		return "", fmt.Errorf("job: reaching rank 0: %w", err)
	}
	return local.String(), nil
}
