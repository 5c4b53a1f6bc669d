package arena

// A treap is a binary search tree in which no node has a higher priority than its parent. The
// priorities are as good as random, which keeps the tree shallow. Each function here takes the
// link that points to the root.

// hashMultiplier is 2^64 divided by the golden ratio, as in Fibonacci hashing.
const hashMultiplier = 0x9e3779b97f4a7c15

// priority is a hash of the address. It decides the tree's shape, and has no effect on what a search finds.
func (b *Block[B, S]) priority() uint64 {
	x := uint64(b.addr) * hashMultiplier
	return (x ^ x>>32) * hashMultiplier
}

// towards returns the link of b's under which other belongs.
func (b *Block[B, S]) towards(other *Block[B, S]) **Block[B, S] {
	if other.before(b) {
		return &b.left
	}
	return &b.right
}

// treeify turns a list into a treap. It leaves a treap as it is.
func treeify[B, S any](root **Block[B, S]) {
	b := *root
	if b.inTreap {
		return
	}
	*root = nil
	for b != nil {
		next := b.right
		treapInsert(root, b)
		b = next
	}
}

func treapInsert[B, S any](link **Block[B, S], b *Block[B, S]) {
	priority := b.priority()
	for *link != nil && (*link).priority() >= priority {
		link = (*link).towards(b)
	}
	// The block takes the place of a subtree, which is split into the nodes before it and those after it.
	less, more := &b.left, &b.right
	for node := *link; node != nil; {
		if node.before(b) {
			*less = node
			less = &node.right
			node = node.right
		} else {
			*more = node
			more = &node.left
			node = node.left
		}
	}
	*less, *more = nil, nil
	*link = b
	b.inTreap = true
}

func treapDelete[B, S any](link **Block[B, S], b *Block[B, S]) {
	for *link != b {
		link = (*link).towards(b)
	}
	// The block's two subtrees are merged in its place.
	less, more := b.left, b.right
	for less != nil && more != nil {
		if less.priority() >= more.priority() {
			*link = less
			link = &less.right
			less = less.right
		} else {
			*link = more
			link = &more.left
			more = more.left
		}
	}
	*link = less
	if less == nil {
		*link = more
	}
	b.left, b.right = nil, nil
	b.inTreap = false
}
