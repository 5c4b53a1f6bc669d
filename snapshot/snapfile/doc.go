// Package snapfile reads and writes snapshot files.
//
// It reads what PyTorch 2.0 and later write with torch.cuda.memory._dump_snapshot, the same as JSON or in a
// page of torch.cuda._memory_viz, the traces and raw memory timelines of PyTorch's profiler, its own
// files, and the CSV logs of RMM; each plain or gzipped, told apart by content.
// It reads data only: nothing in a file is ever executed, and a file that is made to
// exhaust memory is refused with [ErrLimit].
//
// It writes PyTorch's schema, so that PyTorch's viewer and scripts open the file. What only
// this module knows goes in keys that they ignore. What only a file knows is kept in the
// model's Extra fields, so that converting it loses nothing.
//
// docs/snapshot-format.md has the keys and the limits.
package snapfile
