package analysis

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/shortage"
	"github.com/segalloc/segalloc/internal/whatif"
	"github.com/segalloc/segalloc/snapshot"
)

const (
	pytorchVariable = "PYTORCH_CUDA_ALLOC_CONF"
	// plugInCommand runs a PyTorch script on segalloc.
	plugInCommand = "python -m segalloc_torch train.py"
	// A setting is worth a change if it saves the first part of the memory, and another allocator if it saves the second. Either must save leastWaste.
	partSavedBySetting   = 20
	partSavedByAllocator = 10
	// Of two settings whose needs are within this part of each other, the more advisable wins.
	partAlike = 100
)

// settingLine returns what to paste into a shell. A [whatif.Tuning] holds no quotes.
func settingLine(allocator, conf string) string {
	variable := alloc.ConfVariable
	if allocator == snapshot.PyTorch.String() {
		variable = pytorchVariable
	}
	if strings.ContainsAny(conf, "[]>") {
		conf = "'" + conf + "'"
	}
	return variable + "=" + conf
}

func (q *explainer) recorded() (Trial, bool) {
	if len(q.Trials) == 0 || !q.Trials[0].AsRecorded {
		return Trial{}, false
	}
	return q.Trials[0], true
}

// usable reports whether the program can have a trial's settings without changing its allocator.
func (q *explainer) usable(t Trial) bool { return t.Allocator == q.snap.Source.Allocator().String() }

func (q *explainer) usableTrials() []Trial {
	return slices.DeleteFunc(slices.Clone(q.Trials), func(t Trial) bool { return !q.usable(t) })
}

// plugInTrials returns those that a PyTorch program can have by starting on segalloc's plug-in.
func (q *explainer) plugInTrials() []Trial {
	return slices.DeleteFunc(slices.Clone(q.Trials), func(t Trial) bool { return q.usable(t) || !q.from(snapshot.PyTorch) })
}

// bestOf returns the trial that costs least, of those for which cost is not 0.
func bestOf(trials []Trial, cost func(Trial) device.Size) (best Trial, ok bool) {
	for _, t := range trials {
		if c := cost(t); c > 0 && !t.AsRecorded && (!ok || c < cost(best)-cost(best)/partAlike) {
			best, ok = t, true
		}
	}
	return best, ok
}

// choose is bestOf for the program's own settings. Of the plug-in's policies it takes the first that will do, which is the default if that does.
func (q *explainer) choose(trials []Trial, cost func(Trial) device.Size) (Trial, bool) {
	if i := slices.IndexFunc(trials, func(t Trial) bool { return cost(t) > 0 }); i >= 0 && !q.usable(trials[i]) {
		return trials[i], true
	}
	return bestOf(trials, cost)
}

// advise gives the settings that the replays found, then what follows from the findings alone.
func (q *explainer) advise() {
	hint := q.hintAtLimit()
	if hint.summary != "" {
		q.Advice = append(q.Advice, Advice{Message: hint.advice})
	}
	recorded, known := q.recorded()
	switch {
	case q.wouldBeServed(q.state) && !q.wouldFail():
		return
	case q.wouldFail() || q.request != nil && q.Limit > 0 && !recorded.Fits:
		q.adviseToFit()
	case q.request != nil && q.Limit > q.bounds.high && q.bounds.high > 0:
		q.Advice = append(q.Advice, Advice{Message: fmt.Sprintf("With a limit of %v, the recorded settings get past this request.", q.Limit), Replayed: true})
	case q.request != nil && known && q.Limit > 0 && len(q.Findings) > 0:
		q.note("the replay with the recorded settings does not fail, so the replays cannot show that other settings would have helped")
		q.adviseToNeedLess(recorded)
	case known && q.find(Retries) >= 0:
		q.adviseAgainstRetries()
	case known && q.request == nil && (q.faithful || q.LimitBasis != basisGiven):
		q.adviseToSave(recorded)
	}
	q.advisePlugIn()
	if hint.summary == "" && hint.advice != "" {
		q.Advice = append(q.Advice, Advice{Message: hint.advice})
	}
	for _, f := range q.Findings {
		if a := q.untriedSetting(); a.Setting != "" && (f.Cause == Pinned || f.Cause == Stranded && len(f.Blocks) > 0) {
			q.Advice = append(q.Advice, a)
		}
		if a := q.inferred(f); a.Message != "" {
			q.Advice = append(q.Advice, a)
		}
	}
}

func (q *explainer) offer(t Trial, replayed bool, format string, args ...any) {
	a := Advice{Message: t.Name + " " + fmt.Sprintf(format, args...), Replayed: replayed}
	if q.midRun() && t.placesByHistory() {
		a.Replayed = false
		a.Message += " That rests on a guess at the part of the run that came before the trace."
	}
	if q.usable(t) {
		a.Setting = settingLine(t.Allocator, t.Conf)
	} else if q.from(snapshot.PyTorch) {
		a.Message += " Install segalloc's PyTorch plug-in, and start your script like this:"
		a.Setting = plugInCommand
		if t.Conf != confOf(whatif.Setup{Policy: alloc.Lean}) {
			a.Setting = settingLine(t.Allocator, t.Conf) + " " + plugInCommand
		}
	}
	q.Advice = append(q.Advice, a)
}

// placesByHistory reports whether what t needs turns on the segments that earlier work made.
// Pages serve any request, so what they need hardly does.
func (t Trial) placesByHistory() bool {
	if t.Allocator == snapshot.PyTorch.String() {
		return !strings.Contains(t.Conf, whatif.KeyExpandable+":True")
	}
	return strings.Contains(t.Conf, whatif.KeyPolicy+":"+torchPolicy.String()) || strings.Contains(t.Conf, whatif.KeyPages+":False")
}

// isSetting reports whether a offers a setting of the allocator that the program has already.
func (a Advice) isSetting() bool { return a.Setting != "" && !a.isPlugIn() }

func (a Advice) isPlugIn() bool { return strings.HasSuffix(a.Setting, plugInCommand) }

// advisePlugIn offers segalloc to a program that runs out of memory on PyTorch's allocator, if a replay on segalloc fits.
// The default policy is tried first, so it is offered whenever it fits, even if another needs less.
func (q *explainer) advisePlugIn() {
	trials := q.plugInTrials()
	i := slices.IndexFunc(trials, func(t Trial) bool { return t.Fits })
	if i >= 0 && (q.wouldFail() || q.request != nil && q.Limit > 0) {
		q.offerFit(trials[i])
	}
}

// adviseToFit offers the best of the program's own settings, and the best of another kind, since
// some programs cannot use expandable segments. RMM is not replayed, so for a log it names the best of segalloc's.
func (q *explainer) adviseToFit() {
	recorded, _ := q.recorded()
	expandable := func(t Trial) bool { return strings.Contains(t.Conf, whatif.KeyExpandable) }
	cost := func(t Trial) device.Size {
		switch {
		case t.Fits && expandable(t) && q.midRun(): // what the others need depends more on the history that is lost
			return 1
		case t.Fits:
			return cmp.Or(t.Needs, t.PeakReserved)
		case t.Needs == 0 || q.surelyFull() || recorded.Needs > 0 && t.Needs >= recorded.Needs-recorded.Needs/partAlike:
			return 0
		}
		return q.Limit + t.Needs // after all that are sure to fit
	}
	candidates := q.usableTrials()
	best, ok := bestOf(candidates, cost)
	if !ok {
		ours := slices.DeleteFunc(slices.Clone(q.Trials), func(t Trial) bool { return t.Allocator != snapshot.Segalloc.String() })
		if best, ok = bestOf(ours, cost); ok && q.from(snapshot.RMM) {
			q.offerFit(best)
		}
		return
	}
	q.offerFit(best)
	if other, ok := bestOf(slices.DeleteFunc(candidates, func(t Trial) bool { return expandable(t) == expandable(best) }), cost); ok {
		q.offerFit(other)
	}
}

// surelyFull reports whether the request failed for want of memory under any limit that the run may have had.
func (q *explainer) surelyFull() bool {
	return q.request != nil && q.isFull(q.state) && !q.mayNotBeFull(q.state)
}

func (q *explainer) offerFit(t Trial) {
	goal := "gets past this request"
	if q.request == nil {
		goal = "runs the whole trace"
	}
	recorded, _ := q.recorded()
	replayed := !recorded.Fits // A replay shows that a change helps only if it fails without the change.
	switch {
	case !t.Fits:
		q.offer(t, replayed, "%s if the limit was at least %v. Give --limit to be sure.", goal, t.Needs)
	case t.Needs == 0:
		q.offer(t, replayed, "%s.", goal)
	case shortage.TooMuch(t.Needs, max(q.Limit, q.LimitBelow)):
		q.offer(t, replayed, "%s, but with little to spare: it needs %v.", goal, t.Needs)
	default:
		q.offer(t, replayed, "%s, and needs %v.", goal, t.Needs)
	}
}

func (q *explainer) adviseToNeedLess(recorded Trial) {
	best, ok := bestOf(q.usableTrials(), func(t Trial) device.Size { return t.Needs })
	if ok && best.Needs < recorded.Needs-recorded.Needs/partAlike {
		q.offer(best, false, "needs %v less than the recorded settings in the replay.", recorded.Needs-best.Needs)
	}
}

// adviseToSave offers the best of the program's own settings, and then segalloc if that saves more.
// It gives no figure unless the replay with the recorded settings agrees with the recording.
func (q *explainer) adviseToSave(recorded Trial) {
	if !recorded.Fits {
		return
	}
	before := min(recorded.PeakReserved, q.reservedForTrace)
	toBeat := before
	peak := func(t Trial) device.Size {
		worthwhile := before / partSavedByAllocator
		if q.usable(t) {
			worthwhile = before / partSavedBySetting
		}
		if !t.Fits || before-t.PeakReserved < max(worthwhile, leastWaste) || whatif.Agree(t.PeakReserved, toBeat) || t.PeakReserved > toBeat {
			return 0
		}
		return t.PeakReserved
	}
	for _, trials := range [][]Trial{q.usableTrials(), q.plugInTrials()} {
		best, ok := q.choose(trials, peak)
		if !ok {
			continue
		}
		toBeat = best.PeakReserved
		if q.faithful {
			q.offer(best, true, "reserves %v at most, which is %v less.", best.PeakReserved, before-best.PeakReserved)
		} else {
			q.offer(best, false, "does best in the replays, though they do not reproduce the recording.")
		}
	}
}

// inferred returns what usually helps against a cause.
func (q *explainer) inferred(f Finding) Advice {
	switch f.Cause {
	case Full:
		return Advice{Message: "Use less at once: a smaller batch, recomputed activations, a narrower type, or sharding. segalloc top shows who holds the memory."}
	case Growth:
		return Advice{Message: q.growthAdvice()}
	case Retries:
		return Advice{Message: "Use a little less at once, or give the tensors the same sizes in each step, as by padding to a few lengths."}
	case Pinned:
		return Advice{Message: q.either("Allocate long-lived tensors before large temporary ones, or call torch.cuda.empty_cache() between the two.",
			"Allocate long-lived blocks before large temporary ones, or in a pool of their own.")}
	case Idle:
		if q.request != nil {
			return Advice{Message: q.either("Call torch.cuda.empty_cache() before entering torch.cuda.use_mem_pool, or before a capture begins.",
				"Empty the cache before a capture begins, and find any stream or communicator that is stuck; the out-of-memory error names it.")}
		}
	case Stranded:
		return Advice{Message: "Reuse a few streams rather than making new ones, and allocate long-lived blocks on the main one."}
	case PendingFrees:
		return Advice{Message: q.either("Make the streams wait for each other before the free, in place of record_stream, or keep the CPU from running far ahead.",
			"Find the stream, collective or graph that has not finished; the out-of-memory error names it.")}
	case PrivatePools:
		return Advice{Message: q.either("Delete the graphs and MemPools that are done with. Graphs can share one pool, with torch.cuda.graph(g, pool=...), and a MemPool can lend its cache, with use_on_oom=True.",
			"Empty, lend or pause those pools, and close the graphs that are done with.")}
	case Outside:
		return Advice{Message: "End the other processes, which nvidia-smi lists; or set a limit that leaves room for the libraries."}
	}
	return Advice{}
}

// untriedSetting returns the usual setting against pinning, unless the replays have had their say on it.
func (q *explainer) untriedSetting() Advice {
	recorded, replayed := q.recorded()
	if replayed && (q.request == nil || !recorded.Fits || q.Limit > q.bounds.high) || slices.ContainsFunc(q.Advice, Advice.isSetting) {
		return Advice{}
	}
	setup := whatif.Setup{Policy: alloc.Tight, Tuning: q.recorder.Tuning.Untuned()}
	message := "The tight policy keeps small blocks out of large segments."
	switch {
	case q.from(snapshot.PyTorch) && (!q.recorder.Tuning.Expandable() || !q.recorder.Tuning.Modelled()):
		setup = whatif.Setup{Tuning: setup.Tuning.With(whatif.KeyExpandable, "True"), PyTorch: true}
		message = "Expandable segments give back the free pages around a live block. They need PyTorch 2.1 or later, on Linux."
	case !q.from(snapshot.Segalloc):
		return Advice{}
	case q.recorder.Tuning.Whole() && q.recorder.Policy != torchPolicy && !q.recorder.Whole:
		setup.Policy = q.recorder.Policy
		message = "Without pages:False, the free pages around a live block can serve other requests."
	case q.recorder.Policy == alloc.Tight:
		return Advice{}
	}
	t := trialOf(setup)
	return Advice{Message: message, Setting: settingLine(t.Allocator, t.Conf)}
}
