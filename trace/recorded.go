package trace

import "fmt"

// Extra is the keys that a file gave a record and that the model has no field
// for, as the text of one JSON object, or empty. It lets a file be converted without loss.
type Extra string

// PoolID is how PyTorch names a pool. The zero PoolID is the default pool.
type PoolID [2]uint64

// String formats id as PyTorch does, as in "(1, 0)".
func (id PoolID) String() string { return fmt.Sprintf("(%d, %d)", id[0], id[1]) }

// Recorded holds the fields that few events have, so that the others need no memory for them. Events share one, so it must not be changed.
type Recorded struct {
	Action string // the name of an [Unknown] action
	PoolID PoolID // of its pool; PyTorch records it from 2026 on
	Extra  Extra
}
