package exampletest

import (
	"fmt"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/examples/internal/model"
)

// Steps is how long the examples train for by default.
const Steps = 200

// alone trains on the whole batch with no group, and returns the weights and each step's loss.
func alone() (net model.Net, losses []float32) {
	net, samples := model.New(0), model.Shard(0, 1)
	for range Steps {
		loss, backward := net.Pass(samples, 1.0/model.Samples)
		var gradients model.Net
		for layer, gradient := range backward {
			gradients[layer] = gradient
		}
		net.Descend(gradients)
		losses = append(losses, loss)
	}
	return net, losses
}

// CheckWeights checks that they are, within rounding, those of training alone.
func CheckWeights(t *testing.T, got model.Net) {
	t.Helper()
	want, _ := alone()
	for layer := range want {
		assert.InDeltaSlice(t, want[layer], got[layer], 1e-4, "layer %d", layer)
	}
}

// CheckOutput checks that the loss fell to a tenth, as it does when
// training alone, and that just these ranks ended, with the same weights.
func CheckOutput(t *testing.T, out string, ranks ...int) {
	t.Helper()
	_, want := alone()
	losses := map[int]float64{}
	for _, m := range regexp.MustCompile(`step +(\d+)  loss (\S+)`).FindAllStringSubmatch(out, -1) {
		step, err := strconv.Atoi(m[1])
		require.NoError(t, err)
		losses[step], err = strconv.ParseFloat(m[2], 32)
		require.NoError(t, err)
		assert.InEpsilon(t, want[step], losses[step], 1e-3, "step %d", step)
	}
	require.Contains(t, losses, Steps-1)
	assert.Less(t, losses[Steps-1], losses[0]/10)

	ends := regexp.MustCompile(`weights ([0-9a-f]+),`).FindAllStringSubmatch(out, -1)
	require.Len(t, ends, len(ranks))
	for _, rank := range ranks {
		assert.Contains(t, out, fmt.Sprintf("rank %d: weights %s, the same on all %d ranks", rank, ends[0][1], len(ranks)))
	}
}
