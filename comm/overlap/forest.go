package overlap

// forest is a union-find over ranks: those that a path of groups links have one root.
// It maps a rank to its parent, and holds no roots.
type forest map[int]int

func (f forest) root(rank int) int {
	root := rank
	for parent, ok := f[root]; ok; parent, ok = f[root] {
		root = parent
	}
	for rank != root {
		rank, f[rank] = f[rank], root
	}
	return root
}

// join links a group's ranks, which must differ. It stops and returns false where
// two were linked already, since the group then closes a cycle.
func (f forest) join(g Group) bool {
	for i := 1; i < len(g); i++ {
		a, b := f.root(g[0]), f.root(g[i])
		if a == b {
			return false
		}
		f[b] = a
	}
	return true
}
