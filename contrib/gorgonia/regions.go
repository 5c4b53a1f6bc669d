package gorgonia

import (
	"runtime"
	"slices"
	"unsafe"

	"github.com/google/btree"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/segalloc/segalloc/alloc"
)

// life says when a block is freed. The package's comment explains each.
type life uint8

const (
	ofStep life = iota
	held
	lasting
)

// memory is bytes as a [tensor.Memory].
type memory []byte

func (m memory) Uintptr() uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(m))) }
func (m memory) MemSize() uintptr { return uintptr(len(m)) }

// bytesOf returns the memory itself, not a copy.
func bytesOf(m tensor.Memory) memory {
	if m.MemSize() == 0 {
		return nil // an empty tensor panics when it is asked for its address
	}
	p := m.Uintptr()
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&p)), m.MemSize())
}

// setData makes m the data of t, and e its engine.
func setData(t *tensor.Dense, m memory, e tensor.Engine) {
	tensor.FromMemory(m.Uintptr(), m.MemSize())(t)
	runtime.KeepAlive(m)
	tensor.WithEngine(e)(t)
}

// noArithmetic is an engine that computes nothing. The standard engine would give an empty tensor a sum of zero.
type noArithmetic struct{ tensor.Engine }

// empty takes the data from t, so that reading it or computing with it fails.
func empty(t *tensor.Dense) { setData(t, nil, noArithmetic{tensor.StdEng{}}) }

// region is a live block as the CPU sees it, and what Alloc returns.
type region struct {
	memory
	block   alloc.Block
	life    life
	tensors []*tensor.Dense // those that are known to be in the block

	adopter   *G.Node // the node that Adopt was last given with this block, or nil
	adoptedAt int     // how many steps had begun when the block was first adopted
}

// track records that t is in r, so that t is emptied when the block is freed.
func (r *region) track(t *tensor.Dense) {
	if !slices.Contains(r.tensors, t) {
		r.tensors = append(r.tensors, t)
	}
}

// emptyTensors takes the data from the known tensors, so that reading one fails once the block is freed.
func (r *region) emptyTensors() {
	for _, t := range r.tensors {
		// A tensor may have moved to Go's heap, or package tensor's pool may have reused it for other data.
		if t.MemSize() > 0 && r.contains(t.Uintptr()) {
			empty(t)
		}
	}
}

func (r *region) contains(address uintptr) bool { return address-r.Uintptr() < r.MemSize() }

// regions finds a region by any address in it. [alloc.Allocator.Lookup] would not do:
// it knows no pinned memory, and finds the blocks of other engines too.
type regions struct{ tree *btree.BTreeG[regionEntry] }

type regionEntry struct {
	start  uintptr
	region *region
}

func newRegions() regions {
	return regions{btree.NewG(16, func(a, b regionEntry) bool { return a.start < b.start })}
}

func (rs regions) add(r *region)    { rs.tree.ReplaceOrInsert(regionEntry{r.Uintptr(), r}) }
func (rs regions) remove(r *region) { rs.tree.Delete(regionEntry{start: r.Uintptr()}) }

// at returns the region that holds an address, or nil.
func (rs regions) at(address uintptr) (found *region) {
	rs.tree.DescendLessOrEqual(regionEntry{start: address}, func(p regionEntry) bool {
		if p.region.contains(address) {
			found = p.region
		}
		return false
	})
	return found
}

func (rs regions) all() []*region {
	list := make([]*region, 0, rs.tree.Len())
	rs.tree.Ascend(func(p regionEntry) bool {
		list = append(list, p.region)
		return true
	})
	return list
}

// labels name the blocks in the allocator's statistics and snapshots.
var labels = [...]string{ofStep: "gorgonia/step", held: "gorgonia/held", lasting: "gorgonia/lasting"}
