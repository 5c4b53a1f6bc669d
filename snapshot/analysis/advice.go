package analysis

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/whatif"
	"github.com/segalloc/segalloc/snapshot"
)

const (
	pytorchVariable = "PYTORCH_CUDA_ALLOC_CONF"
	// plugInCommand runs a PyTorch script on segalloc.
	plugInCommand = "python -m segalloc_torch train.py"
	// A setting is worth a change if it saves this part of the memory, and leastWaste.
	partSaved = 10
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

func (q *inquiry) recorded() (Trial, bool) {
	if len(q.Trials) == 0 || !q.Trials[0].AsRecorded {
		return Trial{}, false
	}
	return q.Trials[0], true
}

// usable reports whether the program can have a trial's settings without changing its allocator.
func (q *inquiry) usable(t Trial) bool { return t.Allocator == q.snap.Source.String() }

func (q *inquiry) usableTrials() []Trial {
	return slices.DeleteFunc(slices.Clone(q.Trials), func(t Trial) bool { return !q.usable(t) })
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

// advise gives the settings that the replays found, then what follows from the findings alone.
func (q *inquiry) advise() {
	recorded, known := q.recorded()
	switch {
	case q.wouldFail() || q.request != nil && q.Limit > 0 && !recorded.Fits:
		q.adviseToFit()
	case q.request != nil && q.Limit > q.bounds.high && q.bounds.high > 0:
		q.Advice = append(q.Advice, Advice{Message: fmt.Sprintf("With a limit of %v, the recorded settings get past this request.", q.Limit), Replayed: true})
	case q.request != nil && known && q.Limit > 0 && len(q.Findings) > 0:
		q.note("the replay with the recorded settings does not fail, so the replays cannot show that other settings would have helped")
		q.adviseToNeedLess(recorded)
	case known && q.request == nil && (len(q.Findings) > 0 || !q.midRun()): // earlier work may have needed the cache
		q.adviseToSave(recorded)
	}
	q.advisePlugIn()
	for _, f := range q.Findings {
		if a := q.untriedSetting(); a.Setting != "" && (f.Cause == Pinned || f.Cause == Stranded && len(f.Blocks) > 0) {
			q.Advice = append(q.Advice, a)
		}
		if a := q.inferred(f); a.Message != "" {
			q.Advice = append(q.Advice, a)
		}
	}
}

func (q *inquiry) offer(t Trial, replayed bool, format string, args ...any) {
	a := Advice{Message: t.Name + " " + fmt.Sprintf(format, args...), Replayed: replayed}
	if q.usable(t) {
		a.Setting = settingLine(t.Allocator, t.Conf)
	} else if q.from(snapshot.PyTorch) {
		a.Message += " Install segalloc's PyTorch plug-in, and start your script like this:"
		if a.Setting = plugInCommand; t.Conf != confOf(whatif.Setup{Policy: alloc.Lean}) {
			a.Setting = settingLine(t.Allocator, t.Conf) + " " + plugInCommand
		}
	}
	q.Advice = append(q.Advice, a)
}

// isSetting reports whether a offers a setting of the allocator that the program has already.
func (a Advice) isSetting() bool { return a.Setting != "" && !a.isPlugIn() }

func (a Advice) isPlugIn() bool { return strings.HasSuffix(a.Setting, plugInCommand) }

// advisePlugIn offers segalloc to a program that runs out of memory on PyTorch's allocator, if a replay on segalloc fits.
// The default policy is tried first, so it is offered whenever it fits, even if another needs less.
func (q *inquiry) advisePlugIn() {
	i := slices.IndexFunc(q.Trials, func(t Trial) bool { return t.Fits && !q.usable(t) })
	if i >= 0 && q.from(snapshot.PyTorch) && (q.wouldFail() || q.request != nil && q.Limit > 0) {
		q.offerFit(q.Trials[i])
	}
}

// adviseToFit offers the best of the program's own settings, and the best of another kind, since
// some programs cannot use expandable segments. RMM is not replayed, so for a log it names the best of segalloc's.
func (q *inquiry) adviseToFit() {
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
func (q *inquiry) surelyFull() bool {
	return q.request != nil && q.isFull(q.state) && !q.mayNotBeFull(q.state)
}

func (q *inquiry) offerFit(t Trial) {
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
	case tooMuch(t.Needs, max(q.Limit, q.LimitBelow)):
		q.offer(t, replayed, "%s, but with little to spare: it needs %v.", goal, t.Needs)
	default:
		q.offer(t, replayed, "%s, and needs %v.", goal, t.Needs)
	}
}

func (q *inquiry) adviseToNeedLess(recorded Trial) {
	best, ok := bestOf(q.usableTrials(), func(t Trial) device.Size { return t.Needs })
	if ok && best.Needs < recorded.Needs-recorded.Needs/partAlike {
		q.offer(best, false, "needs %v less than the recorded settings in the replay.", recorded.Needs-best.Needs)
	}
}

func (q *inquiry) adviseToSave(recorded Trial) {
	best, ok := bestOf(q.usableTrials(), func(t Trial) device.Size {
		if !t.Fits {
			return 0
		}
		return t.PeakReserved
	})
	if saved := recorded.PeakReserved - best.PeakReserved; ok && recorded.Fits && saved >= max(recorded.PeakReserved/partSaved, leastWaste) {
		q.offer(best, true, "reserves %v at most, which is %v less.", best.PeakReserved, saved)
	}
}

// inferred returns what usually helps against a cause.
func (q *inquiry) inferred(f Finding) Advice {
	either := func(pytorch, ours string) string {
		if ofPyTorchProgram(q.snap, q.t) {
			return pytorch
		}
		return ours
	}
	switch f.Cause {
	case Full:
		return Advice{Message: "Use less at once: a smaller batch, recomputed activations, a narrower type, or sharding. segalloc top shows who holds the memory."}
	case Growth:
		return Advice{Message: either("Find what each step keeps, such as a list of tensors or a loss that is not detached, or put a bound on the batch.",
			"Find what each step keeps, and free it with the step's scope; or put a bound on the batch.")}
	case Pinned:
		return Advice{Message: either("Allocate long-lived tensors before large temporary ones, or call torch.cuda.empty_cache() between the two.",
			"Allocate long-lived blocks before large temporary ones, or in a pool of their own.")}
	case Idle:
		if q.request != nil {
			return Advice{Message: "Empty the cache before the capture begins."}
		}
	case Stranded:
		return Advice{Message: "Reuse a few streams rather than making new ones, and allocate long-lived blocks on the main one."}
	case PendingFrees:
		return Advice{Message: either("Make the streams wait for each other before the free, in place of record_stream, or keep the CPU from running far ahead.",
			"Find the stream, collective or graph that has not finished; the out-of-memory error names it.")}
	case PrivatePools:
		return Advice{Message: either("Share one pool among the graphs, with torch.cuda.graph(g, pool=...), and delete the graphs and pools that are done with.",
			"Empty, lend or pause those pools, and close the graphs that are done with.")}
	case Outside:
		return Advice{Message: "End the other processes, which nvidia-smi lists; or set a limit that leaves room for the libraries."}
	}
	return Advice{}
}

// untriedSetting returns the usual setting against pinning, unless the replays have had their say on it.
func (q *inquiry) untriedSetting() Advice {
	recorded, replayed := q.recorded()
	if replayed && (q.request == nil || !recorded.Fits || q.Limit > q.bounds.high) || slices.ContainsFunc(q.Advice, Advice.isSetting) {
		return Advice{}
	}
	setup := whatif.Setup{Policy: alloc.Tight, Tuning: q.tuning.Untuned()}
	message := "The tight policy keeps small blocks out of large segments."
	switch {
	case q.from(snapshot.PyTorch) && (!q.tuning.Expandable() || !q.tuning.Modelled()):
		setup = whatif.Setup{Tuning: setup.Tuning.With(whatif.KeyExpandable, "True"), PyTorch: true}
		message = "Expandable segments give back the free pages round a live block. They need PyTorch 2.1 or later, on Linux."
	case !q.from(snapshot.Segalloc):
		return Advice{}
	case q.tuning.Whole() && q.policy != torchPolicy && !q.keptWhole():
		setup.Policy = q.policy
		message = "Without pages:False, the free pages round a live block can serve other requests."
	case q.policy == alloc.Tight:
		return Advice{}
	}
	t := trialOf(setup)
	return Advice{Message: message, Setting: settingLine(t.Allocator, t.Conf)}
}
