package stress

import "github.com/segalloc/segalloc/bench/stress/internal/monitor"

// activity is something that a run does, and counts.
type activity uint8

const (
	allocate activity = iota
	free
	verify
	reuse
	crossStream
	crossGoroutine
	pin
	failedHold
	upload
	uploadPinned
	borrow
	scope
	staleFree
	racingFrees
	renewStream
	renewPool
	capture
	outOfMemory
	resize

	churnPages
	mapPage
	aliasPage
	spanningBlock
	resizeInPages
	attachToPages
	collectiveOnSpan

	emptyCache
	pauseKeeping
	pauseDiscarding
	takeSnapshot
	audit

	attachTarget
	useTarget
	closeTarget
	attachOrder
	stuckTarget
	stuckAtLimit

	attachGroup
	collective
	closeIdle
	closeBusy
	abortIdle
	abortBusy
	abortHung

	// From here on they are faults, in the order of [monitor.Fault].
	driverFailure
	driverStall
	registerFailure
	deregisterFailure
	targetStall

	activities
)

// Programs read these names in reports, so to rename one breaks them.
var activityNames = [activities]string{
	allocate: "allocate", free: "free", verify: "verify", reuse: "reuse_in_flight", crossStream: "cross_stream_free",
	crossGoroutine: "cross_goroutine_free", pin: "pin", failedHold: "spoil", upload: "upload", uploadPinned: "upload_pinned",
	borrow: "borrow", scope: "scope", staleFree: "stale_free", racingFrees: "racing_frees", renewStream: "close_stream",
	renewPool: "close_pool", capture: "capture", outOfMemory: "out_of_memory", resize: "resize",
	churnPages: "page_churn", mapPage: "page_map", aliasPage: "page_alias", spanningBlock: "spanning_block",
	resizeInPages: "resize_in_pages", attachToPages: "target_attach_to_pages", collectiveOnSpan: "collective_on_span",
	emptyCache: "empty_cache", pauseKeeping: "pause_keeping", pauseDiscarding: "pause_discarding", takeSnapshot: "snapshot", audit: "audit",
	attachTarget: "target_attach", useTarget: "target_use", closeTarget: "target_close", attachOrder: "target_order",
	stuckTarget: "target_stuck", stuckAtLimit: "target_stuck_at_limit",
	attachGroup: "group_attach", collective: "collective", closeIdle: "group_close", closeBusy: "group_close_in_flight",
	abortIdle: "group_abort", abortBusy: "group_abort_in_flight", abortHung: "group_abort_hung",
	driverFailure: "fault_driver_failure", driverStall: "fault_driver_stall", registerFailure: "fault_register_failure",
	deregisterFailure: "fault_deregister_failure", targetStall: "fault_target_stall",
}

func (a activity) String() string { return activityNames[a] }

func (t *tally) countFault(f monitor.Fault) { t.count(driverFailure+activity(f), nil) }

func (t *tally) countPage(isAlias bool) {
	if isAlias {
		t.count(aliasPage, nil)
	} else {
		t.count(mapPage, nil)
	}
}

// require lists the activities that the run can do, and so must.
func (t *tally) require(faults bool, ranks int) {
	for a := range activities {
		can := faults || a < driverFailure
		switch a {
		case uploadPinned:
			can = t.can.pins
		case pauseKeeping:
			can = t.can.evicts && t.can.pins
		case pauseDiscarding:
			can = t.can.evicts
		case churnPages, mapPage, aliasPage, spanningBlock, resizeInPages, attachToPages, collectiveOnSpan:
			can = t.can.aliases
		case capture:
			can = t.can.captures
		case abortHung:
			can = ranks > 1
		}
		t.counts[a].required = can
	}
}
