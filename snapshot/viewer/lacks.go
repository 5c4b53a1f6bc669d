package viewer

import (
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// lacks says which parts of the page are empty, and what would fill them.
func lacks(source snapshot.Source, t *timeline.Timeline) (all []string) {
	if source == snapshot.RMM {
		return []string{"an RMM log has no segments and no stacks, so the map shows only the blocks, coloured by size"}
	}
	forTrace := "call torch.cuda.memory._record_memory_history() before the program allocates"
	forStacks := `call torch.cuda.memory._record_memory_history(context="all") before the program allocates`
	if source == snapshot.Segalloc {
		forTrace, forStacks = "call the allocator's RecordHistory before the program allocates", "set SEGALLOC_CONF=stacks:True"
	}
	if !t.HasTrace() {
		all = append(all, "there is no trace, and so no history: to record one, "+forTrace)
	}
	if !t.HasStacks() && len(t.Blocks) > 0 {
		all = append(all, "there are no stacks, so blocks are coloured by label or size: to record them, "+forStacks)
	}
	if len(t.Spans) == 0 && len(t.Blocks) > 0 {
		all = append(all, "there are no segments, so what was reserved is not known: save the whole snapshot, not only its trace")
	}
	return all
}
