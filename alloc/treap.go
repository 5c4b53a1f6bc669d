package alloc

// A crowded class of a freeSet is a treap: a search tree that is also a heap of priorities,
// which keeps it shallow. The functions here take the link to its root.

// priority is as good as random. It shapes the tree, and not its order.
func (n *node) priority() uint64 {
	x := uint64(n.ptr) * scramble
	return (x ^ x>>32) * scramble
}

// towards returns the link of n's under which m belongs.
func (n *node) towards(m *node) **node {
	if m.before(n) {
		return &n.left
	}
	return &n.right
}

// plant makes a treap of a class, unless it is one.
func plant(root **node) {
	n := *root
	if n.planted {
		return
	}
	for *root = nil; n != nil; {
		next := n.right
		graft(root, n)
		n = next
	}
}

func graft(link **node, n *node) {
	for priority := n.priority(); *link != nil && (*link).priority() >= priority; {
		link = (*link).towards(n)
	}
	// What hung there is split into n's two subtrees.
	less, more := &n.left, &n.right
	for t := *link; t != nil; {
		if t.before(n) {
			*less, less, t = t, &t.right, t.right
		} else {
			*more, more, t = t, &t.left, t.left
		}
	}
	*link, *less, *more, n.planted = n, nil, nil, true
}

func prune(link **node, n *node) {
	for *link != n {
		link = (*link).towards(n)
	}
	// Its two subtrees are zipped together in its place.
	less, more := n.left, n.right
	for less != nil && more != nil {
		if less.priority() >= more.priority() {
			*link, link, less = less, &less.right, less.right
		} else {
			*link, link, more = more, &more.left, more.left
		}
	}
	if less == nil {
		less = more
	}
	*link, n.left, n.right, n.planted = less, nil, nil, false
}
