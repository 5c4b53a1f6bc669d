package category

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
)

const (
	// mostStates is the most tensors that an optimizer is taken to keep for a parameter: two moments, and a maximum or a master copy.
	mostStates = 3
	// agreement is the share of a model that must fit a pattern for the pattern to count.
	agreement = 0.85
	// misfitPenalty is the weight against a number of copies of a size that is no multiple of it. Buffers and batches make some.
	misfitPenalty = 2
)

// census counts tensors by their size.
type census map[device.Size]int

func (c census) bytes() (sum device.Size) {
	for size, n := range c {
		sum += size * device.Size(n)
	}
	return sum
}

func (c census) tensors() (sum int) {
	for _, n := range c {
		sum += n
	}
	return sum
}

// matcher explains long-lived blocks by their sizes.
type matcher struct {
	*judge
	categories map[*timeline.Block]Category
	// open has the long-lived blocks that have no category yet, by size. Those that are freed last come first.
	open map[device.Size][]*timeline.Block
	// These count the blocks that have their category already, and are there together.
	parameters, gradients, state census
	// stateIsNew says that the trace shows an optimizer making its state, so that older blocks are not its state.
	stateIsNew bool
}

func matchSizes(j *judge, categories map[*timeline.Block]Category) {
	m := &matcher{judge: j, categories: categories, open: map[device.Size][]*timeline.Block{}}
	m.count()
	trained := m.trainedTensors()
	if len(trained) > 0 {
		m.assignParameters(trained)
		m.assignGradients(trained)
		m.assignState(trained)
	}
	m.assignRest(trained)
}

func (m *matcher) count() {
	m.parameters, m.gradients, m.state = census{}, census{}, census{}
	// Gradients are counted at the end of each backward pass, and the largest count is taken.
	byPass := map[timeline.Moment]census{}
	replaced := false
	for i := range m.t.Blocks {
		b := &m.t.Blocks[i]
		switch category := m.categories[b]; {
		case category == Gradients:
			start := m.passes.at(b.From).from
			if byPass[start] == nil {
				byPass[start] = census{}
			}
			byPass[start][b.Requested]++
		case category == Parameters && m.lasts(b):
			m.parameters[b.Requested]++
		case category == OptimizerState && m.lasts(b):
			m.state[b.Requested]++
		case category == Unknown && (m.lasts(b) || m.isReplaced(b)):
			m.open[b.Requested] = append(m.open[b.Requested], b)
			replaced = replaced || m.isReplaced(b)
		}
	}
	for _, counts := range byPass {
		for size, n := range counts {
			m.gradients[size] = max(m.gradients[size], n)
		}
	}
	for _, blocks := range m.open {
		slices.SortStableFunc(blocks, func(x, y *timeline.Block) int { return cmp.Compare(y.Freed, x.Freed) })
	}
	if replaced {
		m.state = census{}
	}
	m.stateIsNew = m.state.bytes() > 0
}

// isReplaced reports whether an optimizer step frees b, as one does that computes new moments and does not update them in place.
// What the step at the very start of a trace frees may be its own temporaries.
func (m *matcher) isReplaced(b *timeline.Block) bool {
	step := m.passes.at(b.Freed)
	return step.kind == Optimizer && step.from != m.passes[0].from
}

// trainedTensors returns the sizes of the parameters that are trained, as far as they can be told.
func (m *matcher) trainedTensors() census {
	// A few gradients may be those of inputs, and larger than all those of a small adapter together.
	matched := census{}
	for size, n := range m.gradients {
		matched[size] = min(n, m.parameters[size]+len(m.open[size]))
	}
	switch {
	case matched.bytes() > 0 && (nearlyAll(matched.bytes(), m.gradients.bytes()) || nearlyAll(matched.tensors(), m.gradients.tensors())):
		return matched
	case len(m.backward) == 0 && m.t.HasTrace():
		return nil
	case len(m.parameters) > 0:
		return m.parameters
	case len(m.backward) == 0:
		return nil
	}
	return m.byMultiples()
}

// byMultiples finds the trained tensors where no gradient shows their sizes: because the gradients are older than
// the recording too, or because FSDP keeps a layer's gradients in one block. Then nearly every size comes in a multiple
// of the same number, which is that of the parameter and its companions.
func (m *matcher) byMultiples() census {
	counts := census{}
	for size, blocks := range m.open {
		counts[size] = len(blocks) + m.state[size]
	}
	if len(m.gradients) == 0 {
		// A backward pass still computes each gradient in a block of its own before it adds it to the old one.
		computed := map[device.Size]bool{}
		for b := range m.t.AllocatedBetween(m.backward[0].from, m.t.Now()-1) {
			if m.passes.at(b.From).kind == Backward {
				computed[b.Requested] = true
			}
		}
		maps.DeleteFunc(counts, func(size device.Size, _ int) bool { return !computed[size] })
	}
	maps.DeleteFunc(counts, func(size device.Size, n int) bool { return size <= 8 || mayBeWorkspaces(size, n) })
	var best census
	bestScore := 0.0
	for copies := 2; copies <= 2+mostStates; copies++ {
		trained := census{}
		var fitting device.Size
		// A size is a multiple by chance once in as many times as there are copies, which gives its weight as evidence.
		score := 0.0
		for size, n := range counts {
			trained[size] = n / copies
			if n%copies == 0 {
				fitting += size * device.Size(n)
				score += math.Log(float64(copies))
			} else {
				score -= misfitPenalty
			}
		}
		if score > bestScore && nearlyAll(fitting, counts.bytes()) && m.fitsGradients(trained) {
			best = trained
			bestScore = score
		}
	}
	return best
}

// fitsGradients reports whether some tensors take about as many bytes as the gradients, if the trace shows any.
func (m *matcher) fitsGradients(trained census) bool {
	have, want := trained.bytes(), m.gradients.bytes()
	return want == 0 || nearlyAll(min(have, want), max(have, want))
}

func nearlyAll[N int | device.Size](part, whole N) bool {
	return float64(part) >= agreement*float64(whole)
}

// assign gives a category to at most n of the open blocks of a size.
func (m *matcher) assign(category Category, size device.Size, n int) {
	n = min(max(n, 0), len(m.open[size]))
	for _, b := range m.open[size][:n] {
		m.categories[b] = category
	}
	m.open[size] = m.open[size][n:]
}

// covers reports whether nearly all of the wanted blocks are among the open ones.
func (m *matcher) covers(wanted census) bool {
	var found device.Size
	for size, n := range wanted {
		found += size * device.Size(min(n, len(m.open[size])))
	}
	return nearlyAll(found, wanted.bytes())
}

// openBytes returns the bytes of the open blocks, but for those that may be workspaces.
func (m *matcher) openBytes() (sum device.Size) {
	for size, blocks := range m.open {
		if !mayBeWorkspaces(size, len(blocks)) {
			sum += size * device.Size(len(blocks))
		}
	}
	return sum
}

func (m *matcher) assignParameters(trained census) {
	for size, n := range trained {
		m.assign(Parameters, size, n-m.parameters[size])
	}
}

// assignGradients finds the gradients that were there before the trace: all of them if they
// are zeroed in place, and otherwise those that the step before the recording left.
func (m *matcher) assignGradients(trained census) {
	if len(m.gradients) == 0 {
		for size, n := range trained {
			m.assign(Gradients, size, n)
		}
		return
	}
	left := maps.Clone(m.gradients)
	for b := range m.t.AllocatedBetween(0, 0) {
		if m.categories[b] == Gradients {
			left[b.Requested]--
		}
	}
	for b := range m.t.AllocatedBetween(0, 0) {
		if m.categories[b] == Unknown && !m.lasts(b) && !m.isReplaced(b) && left[b.Requested] > 0 {
			m.categories[b] = Gradients
			left[b.Requested]--
		}
	}
}

// assignState finds the most tensors for each parameter that the open blocks cover. Each is of the parameter's
// size, or of twice that where the optimizer keeps 32-bit state for 16-bit parameters.
func (m *matcher) assignState(trained census) {
	if m.stateIsNew {
		return
	}
	var best census
	for same := range mostStates + 1 {
		for doubled := range mostStates + 1 - same {
			wanted := census{}
			for size, n := range trained {
				wanted[size] += same * n
				wanted[2*size] += doubled * n
			}
			// Few optimizers keep three tensors of the parameter's size, whereas frozen layers often have that size.
			if same == mostStates && !nearlyAll(wanted.bytes(), m.openBytes()) {
				continue
			}
			if wanted.bytes() > best.bytes() && m.covers(wanted) {
				best = wanted
			}
		}
	}
	for size, n := range best {
		m.assign(OptimizerState, size, n)
	}
}

// assignRest judges the long-lived blocks that no trained tensor accounts for.
func (m *matcher) assignRest(trained census) {
	var early []*timeline.Block
	var earlyBytes device.Size
	for size, blocks := range m.open {
		for _, b := range blocks {
			switch {
			case b.Stack == nil && mayBeWorkspaces(size, len(blocks)):
				m.categories[b] = Workspaces
			case b.Stack != nil:
				m.categories[b] = Other
			case m.lasts(b) && b.From < m.setUp:
				early = append(early, b)
				earlyBytes += b.Size
			}
		}
	}
	// Beside trained parameters, a remainder of their own size or less may as well be DDP's buckets or a data set.
	// A larger one is a frozen model, and so is all that a program without gradients holds before it runs a model.
	frozen := len(trained) > 0 && earlyBytes > max(trained.bytes(), m.gradients.bytes())*3/2
	untrained := len(m.backward) == 0 && m.setUp < m.t.Now()
	if (frozen || untrained) && earlyBytes > m.parameters.bytes() {
		for _, b := range early {
			m.categories[b] = ProbablyParameters
		}
	}
}
