// Package model is a two-layer network and its data. The arithmetic is on the
// CPU, since segalloc has no kernels; a framework would run its own on the blocks.
package model

import (
	"iter"
	"math"
	"math/rand/v2"
)

const (
	inputs = 4
	hidden = 32
	rate   = 0.2
)

// Net is each layer's weights. The hidden layer has a row for each unit; every row ends with its bias.
type Net [2][]float32

// New returns a network with random weights.
func New(seed uint64) Net {
	random := rand.New(rand.NewPCG(seed, 0))
	n := Net{make([]float32, hidden*(inputs+1)), make([]float32, hidden+1)}
	for layer, spread := range []float64{0.7, 0.1} {
		for i := range n[layer] {
			n[layer][i] = float32(random.NormFloat64() * spread)
		}
	}
	return n
}

// Pass runs the samples forward. It returns the loss, which is scale times the sum of squared errors,
// and the backward pass, which yields each layer's gradient as soon as it has it, last layer first.
func (n Net) Pass(samples []Sample, scale float32) (loss float32, backward iter.Seq2[int, []float32]) {
	units := make([][hidden]float32, len(samples))
	slopes := make([]float32, len(samples)) // of the loss, by each output
	for i, s := range samples {
		for u := range hidden {
			units[i][u] = float32(math.Tanh(float64(affine(row(n[0], u), s.x[:]))))
		}
		miss := affine(n[1], units[i][:]) - s.y
		loss += scale * miss * miss
		slopes[i] = 2 * scale * miss
	}
	return loss, func(yield func(int, []float32) bool) {
		gradient := make([]float32, len(n[1]))
		for i := range samples {
			accumulate(gradient, units[i][:], slopes[i])
		}
		if !yield(1, gradient) {
			return
		}
		gradient = make([]float32, len(n[0]))
		for i, s := range samples {
			for u, unit := range units[i] {
				accumulate(row(gradient, u), s.x[:], slopes[i]*n[1][u]*(1-unit*unit))
			}
		}
		yield(0, gradient)
	}
}

// Descend takes one step against a gradient.
func (n Net) Descend(gradient Net) {
	for layer := range n {
		for i, g := range gradient[layer] {
			n[layer][i] -= rate * g
		}
	}
}

func row(layer []float32, unit int) []float32 { return layer[unit*(inputs+1):][:inputs+1] }

func affine(weights, x []float32) float32 {
	sum := weights[len(x)]
	for i := range x {
		sum += weights[i] * x[i]
	}
	return sum
}

func accumulate(gradient, x []float32, slope float32) {
	for i := range x {
		gradient[i] += slope * x[i]
	}
	gradient[len(x)] += slope
}
