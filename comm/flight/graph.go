package flight

import "slices"

// graph gives the nodes that each node has an edge to.
type graph [][]int

func (g *graph) add() int {
	*g = append(*g, nil)
	return len(*g) - 1
}

// components numbers the nodes so that two are equal when each can reach the other.
// It is Kosaraju's method, without recursion, since a path may be as long as the dumps.
func (g graph) components() []int {
	var finished, path []int
	tried := make([]int, len(g)) // edges
	seen := make([]bool, len(g))
	reverse := make(graph, len(g))
	for start := range g {
		if !seen[start] {
			seen[start], path = true, append(path, start)
		}
		for len(path) > 0 {
			n := path[len(path)-1]
			if tried[n] == len(g[n]) {
				finished, path = append(finished, n), path[:len(path)-1]
				continue
			}
			next := g[n][tried[n]]
			tried[n]++
			reverse[next] = append(reverse[next], n)
			if !seen[next] {
				seen[next], path = true, append(path, next)
			}
		}
	}
	component := make([]int, len(g))
	for _, start := range slices.Backward(finished) {
		for path = append(path, start); len(path) > 0; {
			n := path[len(path)-1]
			if path = path[:len(path)-1]; component[n] == 0 {
				component[n], path = start+1, append(path, reverse[n]...)
			}
		}
	}
	return component
}

// cycle returns the nodes of a shortest cycle that begins at start, or nil.
func (g graph) cycle(start int, component []int) []int {
	from := map[int]int{}
	for queue := []int{start}; len(queue) > 0; queue = queue[1:] {
		n := queue[0]
		for _, next := range g[n] {
			if next == start {
				nodes := []int{n}
				for n != start {
					n = from[n]
					nodes = append(nodes, n)
				}
				slices.Reverse(nodes)
				return nodes
			}
			if _, seen := from[next]; !seen && component[next] == component[start] {
				from[next], queue = n, append(queue, next)
			}
		}
	}
	return nil
}
