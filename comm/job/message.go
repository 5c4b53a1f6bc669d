package job

import (
	"crypto/sha256"
	"encoding/binary"
	"io"
	"time"
)

// kind is what a message says.
type kind string

const (
	msgWatch    kind = "watch"    // keep this connection open
	msgDrain    kind = "drain"    // to oneself: answer when earlier messages have been read
	msgLeave    kind = "leave"    // the sender is closing, after announcing Notices
	msgDied     kind = "died"     // Ranks have died, and Lost are unreachable
	msgAnnounce kind = "announce" // the sender announces Notices

	msgRenew   kind = "renew"   // to a collector: the sender wants the promises of Ranks
	msgPromise kind = "promise" // from a collector: the sender wants the receiver's promise

	msgArrive  kind = "arrive"  // the sender has come, with its data
	msgQuit    kind = "quit"    // the sender wants to stop waiting, because of Failed
	msgCall    kind = "call"    // the sender leads, under Ballot
	msgPropose kind = "propose" // Ranks and their data, under Ballot
	msgDecide  kind = "decide"  // the result is Ranks, or Failed
	msgTooFew  kind = "too few" // the sender stops leading, since Ranks are no majority
)

// A connection carries a token, a message and its payloads one way, and a receipt back.
type (
	message struct {
		Kind      kind
		Ranks     rankSet        `json:",omitzero"`
		Lost      rankSet        `json:",omitzero"`
		Notices   []announcement `json:",omitzero"`
		Following bool           `json:",omitzero"` // in a leave message: the sender still has a group with the receiver
		Meeting   meetingID      `json:",omitzero"`
		Terms     digest         `json:",omitzero"`
		Ballot    int            `json:",omitzero"`
		Failed    *absence       `json:",omitzero"`
		Payloads  int            `json:",omitzero"`
	}
	receipt struct {
		Here      bool    `json:",omitzero"` // the receiver is in the meeting
		Data      []byte  `json:",omitzero"` // its data, in answer to a call
		Came      rankSet `json:",omitzero"` // in answer to a quit
		Over      bool    `json:",omitzero"` // the receiver has the meeting's result, or is past it
		Completed bool    `json:",omitzero"` // it has completed this meeting, or a later one of the key
		Mismatch  bool    `json:",omitzero"` // it knows the meeting under other terms

		// In a majority meeting, these are the fields of the receiver's record.
		Ballot int      `json:",omitzero"`
		Offer  *message `json:",omitzero"`
		Result *message `json:",omitzero"`

		Promised   rankSet       `json:",omitzero"` // in answer to a renewal: whose promises cover the sender
		Lease      time.Duration `json:",omitzero"` // and how long they all last
		Uninformed rankSet       `json:",omitzero"` // in answer to a collector: whom the promise excludes

		FoundUnreachable bool `json:",omitzero"` // in answer to a watch: the receiver has found the sender unreachable
	}
)

// digest stands for a name of any length.
type digest [2]uint64

func digestOf(name string) digest {
	sum := sha256.Sum256([]byte(name))
	return digest{binary.BigEndian.Uint64(sum[:]), binary.BigEndian.Uint64(sum[8:])}
}

const tokenSize = 4 + sha256.Size

// token opens a connection: the sender's rank, and proof that it is of this job.
func (j *Job) token(from, to int) []byte {
	sender := binary.BigEndian.AppendUint32(nil, uint32(from))
	return append(sender, sign(j.key, "pass", sender, binary.BigEndian.AppendUint32(nil, uint32(to)))...)
}

// payloads are members' data, encoded once for any number of receivers.
type payloads struct {
	count int
	bytes []byte
}

func payloadsOf(ranks []int, data map[int][]byte) *payloads {
	s := &payloads{count: len(ranks)}
	for _, r := range ranks {
		s.bytes = binary.BigEndian.AppendUint16(s.bytes, uint16(r))
		s.bytes = binary.BigEndian.AppendUint16(s.bytes, uint16(len(data[r])))
		s.bytes = append(s.bytes, data[r]...)
	}
	return s
}

func readPayloads(r io.Reader, count, size int) (map[int][]byte, error) {
	data := map[int][]byte{}
	for range min(count, size) {
		var head [4]byte
		if _, err := io.ReadFull(r, head[:]); err != nil {
			return nil, err
		}
		rank, length := int(binary.BigEndian.Uint16(head[:])), binary.BigEndian.Uint16(head[2:])
		if rank >= size || length > MaxData {
			return nil, errGarbled
		}
		data[rank] = make([]byte, length)
		if _, err := io.ReadFull(r, data[rank]); err != nil {
			return nil, err
		}
	}
	return data, nil
}
