package model

import (
	"math"
	"math/rand/v2"
)

// Samples is the size of the data set, which is also the batch.
const Samples = 128

// Sample is an input, and the output to learn.
type Sample struct {
	x [inputs]float32
	y float32
}

// Shard returns one rank's part of the data. The parts differ in length by one at most.
func Shard(rank, size int) []Sample {
	var shard []Sample
	for i := rank; i < Samples; i += size {
		random := rand.New(rand.NewPCG(uint64(i), 1))
		var s Sample
		for j := range s.x {
			s.x[j] = 2*random.Float32() - 1
		}
		s.y = float32(math.Sin(float64(2*s.x[0]+s.x[1]))) + s.x[2]*s.x[3]
		shard = append(shard, s)
	}
	return shard
}
