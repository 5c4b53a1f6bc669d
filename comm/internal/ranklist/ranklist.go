// Package ranklist lists the ranks of a group or a job.
package ranklist

// UpTo returns the ranks from 0 to size-1.
func UpTo(size int) []int {
	ranks := make([]int, max(size, 0))
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}
