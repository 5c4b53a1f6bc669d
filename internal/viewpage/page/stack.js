// A stack, or why there is none.

// stackList lists a stack, innermost first. The user's frame is marked, and runs of a framework's are folded.
function stackList(app, stack, whyNone) {
  const { recording } = app, frames = recording.framesOf(stack), user = recording.stacks.user[stack], found = app.matches?.frames;
  if (!frames.length) return element('p.faint.no-stack', whyNone);
  const row = i => {
    const { name, brief, where } = recording.frame(frames[i]);
    return element(`div.frame${i === user ? '.user' : ''}${found?.[frames[i]] ? '.found' : ''}`,
      having(element('span.name', brief.split(' (')[0]), { title: name }),
      element('span.where', where));
  };
  const foldable = i => i < frames.length && i !== user && !recording.frames.mine[frames[i]], parts = [];
  for (let i = 0; i < frames.length;) {
    const run = [];
    while (foldable(i)) run.push(i++);
    if (run.length > 1) {
      const fold = element('details', element('summary', `${run.length} framework frames`), run.map(row));
      parts.push(having(fold, { open: run.some(j => found?.[frames[j]]) }));
    } else {
      parts.push(row(run[0] ?? i++));
    }
  }
  return element('div.stack', parts);
}

// whyNoStack says why the file has no stack for what was made at a moment.
function whyNoStack(history, made) {
  const { recording: { source, stacks } } = history, fileHasStacks = stacks.length > 1;
  const traced = history.events.length > 0;
  if (source === 'rmm') return 'No stack: an RMM log cannot hold stacks.';
  if (source === 'pytorch-timeline') return 'No stack: a memory timeline cannot hold stacks.';
  if (source === 'pytorch-profiler') {
    if (made === 0) return 'No stack: it was made before the profile began.';
    if (fileHasStacks) return 'No stack: the profiler saw no call on its thread at that time.';
    return 'No stack: the profile was recorded without stacks. To record them, pass with_stack=True to torch.profiler.profile.';
  }
  if (!fileHasStacks) {
    return `No stack: the file was recorded without stacks. To record them, ${history.ours ? 'set SEGALLOC_CONF=stacks:True, or in PyTorch ' : ''}` +
      'call torch.cuda.memory._record_memory_history(context="all") before the program allocates.';
  }
  if (made === 0 && !traced) return 'No stack: it was made before stacks were recorded, or by a thread without Python frames.';
  if (made === 0) return 'No stack: it was made before the trace began. Start recording earlier, or keep more events.';
  if (made === history.now) return 'No stack: it was made after the trace ended.';
  if (!history.traceHasStacks) return 'No stack: the file has stacks only for the blocks that were live in the snapshot. To keep the others, record with context="all".';
  if (history.ours) return 'No stack: stacks were off when it was made, or its thread had no frames to record.';
  return 'No stack: its thread had no Python frames, as in the backward pass. To see C++ frames, record with stacks="all".';
}
