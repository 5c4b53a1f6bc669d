package flight_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm/flight"
)

type ranks = []string // a script each; see record

// scenario wants exactly these findings, so each also shows that no other fires.
type scenario struct {
	groups  groups
	scripts ranks
	want    string
	says    string // in the text; a line that begins with "!" must not be
}

var (
	two      = groups{"a": {0, 1}}
	three    = groups{"a": {0, 1, 2}}
	twice    = groups{"a": {0, 1}, "b": {0, 1}}
	chain    = groups{"a": {0, 1}, "b": {1, 2}}
	triangle = groups{"a": {0, 1}, "b": {1, 2}, "c": {2, 0}}
)

func check(t *testing.T, scenarios map[string]scenario) {
	for name, c := range scenarios {
		t.Run(name, func(t *testing.T) {
			dumps := run(c.groups, c.scripts...)
			r := flight.Analyze(dumps...)
			require.Equal(t, c.want, summary(r), r)
			for phrase := range strings.SplitSeq(c.says, "\n") {
				if unwanted, ok := strings.CutPrefix(phrase, "!"); ok {
					assert.NotContains(t, r.String(), unwanted)
				} else {
					assert.Contains(t, r.String(), phrase)
				}
			}
			assert.Equal(t, run(c.groups, c.scripts...), dumps, "the dumps changed")
			slices.Reverse(dumps)
			assert.Equal(t, r, flight.Analyze(dumps...), "the order of the dumps matters")
		})
	}
}

func TestNothingWrong(t *testing.T) {
	check(t, map[string]scenario{
		"all finished":        {two, ranks{"a:reduce@1 a:send@1 close:a", "a:reduce@1 a:recv@0 close:a"}, "", "Nothing is wrong\n!note"},
		"dumped at two times": {two, ranks{"a:barrier a:barrier a:send@1", "a:barrier"}, "", "Nothing is wrong"},
		"one has no dump":     {two, ranks{"a:barrier", "-"}, "", `note: group "a" has no dump from rank 1`},
		"captured":            {two, ranks{"a:barrier~", "a:barrier~"}, "", "Nothing is wrong"},
		"not seen to end":     {twice, ranks{"a:barrier? b:barrier", "a:barrier b:barrier"}, "", "Nothing is wrong"},
		"in flight earlier":   {two, ranks{"a:barrier? dump t:1 end:a", "a:barrier"}, "", "Read 3 dumps of 2 devices, with 1 group."},
		"and dropped since":   {two, ranks{"a:barrier? dump t:1 drop:1", "a:barrier"}, "", "Nothing is wrong"},
		"rings of two sizes":  {two, ranks{"a:gather@0 a:barrier a:all-gather drop:2", "a:gather@0 a:barrier a:all-gather"}, "", "Nothing is wrong"},
		"own work differs":    {two, ranks{"a:own a:barrier", "a:barrier"}, "", "Nothing is wrong"},
	})
}

func TestRanksThatDidNotArrive(t *testing.T) {
	const second = "a:barrier a:all-reduce?"
	check(t, map[string]scenario{
		"skipped, then idle": {three, ranks{second, "a:barrier", second}, "absent a#2 [1] skipped",
			"rank 1 never arrived at all-reduce #2 of group \"a\": it skipped a call\nnode, pid 101, cuda:0\nWaiting: ranks 0, 2.\n!identical\n!older"},
		"one short of identical calls": {two, ranks{"a:barrier a:barrier a:barrier#", "a:barrier a:barrier"}, "absent a#3 [1] skipped", "may be an earlier one"},
		"far behind":                   {two, ranks{"a:barrier? a:barrier? a:barrier?", ""}, "absent a#1 [1]", "issued: 0, against 3\n!skipped"},
		"the ring lost the first":      {two, ranks{"a:barrier? a:barrier? drop:1", ""}, "absent a#2 [1]", "issued: 0, against 2"},
		"numbers in the job": {groups{"a": {2, 0}}, ranks{"", "-", "a:barrier?"}, "absent a#1 [0] skipped",
			"rank 0 (group rank 1) never\nWaiting: rank 2 (group rank 0)"},
		"an old dump":       {two, ranks{"t:5 a:barrier?", ""}, "absent a#1 [1] skipped", "older than the operation"},
		"it had aborted":    {two, ranks{"t:5 a:barrier?", "fail:a"}, "absent a#1 [1] skipped", "had already failed on rank 1: timed out"},
		"behind an abort's": {three, ranks{"a:barrier# a:all-reduce#", second, "a:barrier"}, "absent a#2 [2] skipped", "never arrived"},

		"killed":            {groups{"a": {0, 1, 2, 3, 4}}, ranks{second, "-", "-", "-", second}, "no-dump a#2 [1 2 3]", "no dump from ranks 1-3"},
		"absent and killed": {three, ranks{second, "-", "a:barrier"}, "absent a#2 [2] skipped; no-dump a#2 [1]", "no dump from rank 1"},

		"closed early":          {two, ranks{second, "a:barrier close:a"}, "closed a#2 [1] skipped", "rank 1 closed the group without joining all-reduce #2"},
		"closed; the root ends": {two, ranks{"a:broadcast@0 a:broadcast@0", "close:a"}, "closed a#1 [1]", "broadcast #1"},
		"closed after its part": {two, ranks{second, "a:barrier a:all-reduce close:a"}, "stalled a#2 [0]", "ended only on rank 1"},

		"late":          {two, ranks{"a:barrier? t:60 abort:a", "t:72 a:barrier? abort:a"}, "late a#1 [1]", "12s after rank 0 had given up"},
		"slow, in time": {two, ranks{"a:barrier? t:60 abort:a", "t:59 a:barrier? t:61 abort:a"}, "stalled a#1 []", "failed first on rank 0"},
	})
}

func TestMismatches(t *testing.T) {
	differ := func(most, one, says string) scenario {
		return scenario{three, ranks{"a:barrier " + most, "a:barrier " + one, "a:barrier " + most}, "mismatch a#2 [1]", says}
	}
	const program = "a:barrier a:all-gather? a:all-reduce? a:reduce@0?"
	const skipping = "a:barrier a:all-reduce? a:reduce@0?"
	const alternating = "a:all-gather? a:barrier? a:all-gather? a:barrier?"
	check(t, map[string]scenario{
		"size": differ("a:all-reduce/1048577", "a:all-reduce/1048578",
			"minority is rank 1\nranks 0, 2: all-reduce, 1048577 B, f32\nrank 1: all-reduce, 1048578 B\ncannot be trusted\n!skipped\n!ring"),
		"type":                      differ("a:all-reduce?", "a:all-reduce=f16?", "rank 1: all-reduce, 1 KiB, f16\n!trusted"),
		"reduction":                 differ("a:all-reduce", "a:all-reduce=max", "f32, max"),
		"root":                      differ("a:broadcast@0", "a:broadcast@1", "root rank 0\nroot rank 1"),
		"pairs":                     differ("a:permute=0>1", "a:permute=1>0", "pairs 1>0"),
		"registered":                differ("a:all-gather", "a:all-gather=unregistered", "f32, unregistered memory"),
		"captured":                  differ("a:all-gather~", "a:all-gather/8~", "8 B"),
		"kind":                      differ("a:all-gather?", "a:all-reduce?", "may have been skipped"),
		"an extra call":             differ("a:all-gather? a:reduce@0?", "a:barrier? a:all-gather? a:reduce@0?", "rank 1 issued an extra barrier"),
		"one odd call among equals": differ("a:all-reduce a:all-reduce a:all-reduce", "a:all-reduce/8 a:all-reduce a:all-reduce", "minority is rank 1"),
		"not shifted":               differ("a:all-gather? a:all-reduce? a:barrier?", "a:all-reduce? a:all-reduce? a:barrier?", "minority is rank 1"),

		"skipped":         {three, ranks{program, program, skipping}, "mismatch a#2 [2] skipped", "rank 2 skipped the all-gather\nrank 2: all-reduce"},
		"skipped, of two": {two, ranks{skipping, program}, "mismatch a#2 [0] skipped", "rank 0 skipped"},
		"and ran ahead":   {two, ranks{program, skipping + " a:barrier? a:barrier?"}, "mismatch a#2 [1] skipped", "rank 1 skipped"},
		"alternating":     {two, ranks{"a:barrier? a:all-gather? a:barrier?", alternating}, "mismatch a#1 [0] skipped", "rank 0 skipped"},
		"no way to tell":  {two, ranks{alternating, "a:barrier? a:all-gather? a:barrier? a:all-gather?"}, "mismatch a#1 [0 1]", "no side is the larger"},
		"three sides":     {three, ranks{"a:barrier?", "a:all-gather?", "a:all-reduce?"}, "mismatch a#1 [0 1 2]", "rank 2: all-reduce"},
		"skipped, and hung later": {two, ranks{"a:all-reduce/4 a:all-reduce/8 a:all-reduce/16?", "a:all-reduce/8 a:all-reduce/16"},
			"mismatch a#1 [1] skipped; (absent a#3 [1] skipped)", "As a result:"},
		"skipped, across groups": {twice, ranks{"a:all-gather? b:barrier? a:all-reduce?", "b:barrier? a:all-reduce?"},
			"mismatch a#1 [1] skipped; (order a#1 [0 1])", "rank 1 skipped"},

		"stalled later": {two, ranks{"a:all-reduce/4 a:barrier?", "a:all-reduce/8 a:barrier?"}, "mismatch a#1 [0 1]; (stalled a#2 [])", "4 B"},
		"harmless, then a kill": {three, ranks{"a:all-gather a:barrier?", "a:all-gather=unregistered a:barrier?", "-"},
			"no-dump a#2 [2]; mismatch a#1 [0 1]", "unregistered"},
		"harmless, then another": {three, ranks{"a:gather@0 a:barrier?", "a:gather@0=unregistered a:barrier?", "a:gather@0 a:all-reduce?"},
			"mismatch a#2 [2]; mismatch a#1 [1]", "rank 2: all-reduce"},
		"queued behind a kill": {three, ranks{"a:barrier? a:all-reduce?", "a:barrier? a:all-gather?", "-"}, "no-dump a#1 [2]; mismatch a#2 [0 1]", "no dump"},
		"rings of two sizes": {two, ranks{"a:reduce@0 a:barrier a:all-reduce/4 drop:2", "a:reduce@1 a:barrier a:all-reduce/8 drop:1"},
			"mismatch a#3 [0 1]", "The ring of rank 0 has lost"},
		"the majority left no dump": {groups{"a": {0, 1, 2, 3, 4}}, ranks{program, program, skipping, "-", "-"}, "mismatch a#2 [0 1 2] skipped",
			"Unsure: The dumps lack the call of ranks 3, 4\n!rank 2 skipped"},
		"one dump cannot turn the majority": {groups{"a": {0, 1, 2, 3, 4}}, ranks{program, program, skipping, program, "-"}, "mismatch a#2 [2] skipped", "!Unsure"},
		"only in an earlier dump":           {two, ranks{"a:reduce@0 dump a:barrier a:barrier drop:2", "a:reduce@1 a:barrier a:barrier"}, "mismatch a#1 [0 1]", "root rank 0"},
	})
}

func TestSendsAndReceives(t *testing.T) {
	check(t, map[string]scenario{
		"no receive":       {two, ranks{"a:send@1 a:send@1?", "a:recv@0"}, "unmatched a#2 [1]", "rank 1 never issued the receive for transfer #2 from rank 0 to rank 1"},
		"no send":          {two, ranks{"", "a:recv@0?"}, "unmatched a#1 [0]", "rank 0 never issued the send"},
		"matched by turn":  {three, ranks{"a:send@2/4 a:send@1/8", "a:recv@0/8", "a:recv@0/4"}, "", "Nothing is wrong"},
		"sizes":            {two, ranks{"a:send@1 a:send@1/8", "a:recv@0 a:recv@0/4"}, "mismatch a#2 [0 1]", "rank 0 sends 8 B, and rank 1 expects 4 B"},
		"types may differ": {two, ranks{"a:send@1=f16", "a:recv@0"}, "", "Nothing is wrong"},
		"the wrong peer":   {three, ranks{"a:send@1?", "a:recv@2?", ""}, "unmatched a#1 [2]; (blocked a#1 [2])", "rank 2 never issued the send"},
		"a killed peer":    {three, ranks{"a:send@1?", "-", "-"}, "no-dump a#1 [1]", "no dump from rank 1"},
		"never received":   {two, ranks{"a:send@1", "close:a"}, "closed a#1 [1]", "transfer #1"},

		"both send first":          {two, ranks{"a:send@1? a:recv@1?", "a:send@0? a:recv@0?"}, "crossed a#1 [0 1]", "each rank sends first"},
		"and block the host":       {two, ranks{"a:send@1!", "a:send@0!"}, "crossed a#1 [0 1]", "each rank sends first"},
		"a ring of receives":       {three, ranks{"a:recv@2?", "a:recv@0?", "a:recv@1?"}, "crossed a#1 [0 1 2]", "each rank receives first"},
		"to itself":                {two, ranks{"a:send@0? a:recv@0?", ""}, "crossed a#1 [0]", "batch them"},
		"batched":                  {two, ranks{"a:send@1? +a:recv@1?", "a:send@0? +a:recv@0?"}, "stalled a#1 []; stalled a#1 []", "all ranks arrived"},
		"the sends ended":          {two, ranks{"a:send@1 a:recv@1?", "a:send@0 a:recv@0?"}, "stalled a#1 [1]; stalled a#1 [0]", "ended only on"},
		"a batch with a dead peer": {three, ranks{"a:send@1? +a:recv@2?", "-", "a:send@0"}, "no-dump a#1 [1]; (stalled a#1 [1])", "no dump"},
		"against a collective":     {two, ranks{"a:send@1? a:barrier?", "a:barrier? a:recv@0?"}, "order a#1 [0 1]", "rank 1 issued barrier #1 of group \"a\" before transfer #1"},
	})
}

func TestOrder(t *testing.T) {
	const ab, ba = "a:barrier? b:barrier?", "b:barrier? a:barrier?"
	both := groups{"a": {0, 1, 2}, "b": {0, 1, 2}}
	check(t, map[string]scenario{
		"two ranks": {twice, ranks{ab, ba}, "order a#1 [0 1]",
			"rank 0 issued barrier #1 of group \"a\" before barrier #1 of group \"b\"\nrank 1 issued barrier #1 of group \"b\" before\n!skipped"},
		"one of three":       {both, ranks{ba, ab, ba}, "order b#1 [1]", "ranks 0, 2 issued"},
		"some left no dump":  {groups{"a": {0, 1, 2, 3, 4}, "b": {0, 1, 2, 3, 4}}, ranks{ba, ab, ba, "-", "-"}, "order b#1 [0 1 2]", "Unsure: The dumps do not show the order in which ranks 3, 4"},
		"hosts that wait":    {twice, ranks{"a:barrier?", "b:barrier?"}, "order a#1 [0 1]", "and not yet\nA skipped call looks the same"},
		"one went on":        {twice, ranks{ab, "b:barrier?"}, "order a#1 [1]", "and not yet"},
		"work between":       {twice, ranks{"a:barrier? a:own? b:barrier?", ba}, "order a#1 [0 1]", "!own"},
		"the triangle":       {triangle, ranks{"a:barrier? c:barrier?", ba, "c:barrier? b:barrier?"}, "order a#1 [0 1 2]", `group "a" and group "b" and group "c"`},
		"undone by an abort": {twice, ranks{ab + " t:60 fail:a dump t:61 abort:a end:b", ba + " t:61 end:b abort:a"}, "order a#1 [0 1]", "different orders"},

		"the same order":   {twice, ranks{ab, ab}, "stalled a#1 []; (blocked b#1 [])", "!orders"},
		"one step":         {twice, ranks{"a:barrier? +b:barrier?", "b:barrier? +a:barrier?"}, "stalled a#1 []; stalled b#1 []", "!orders"},
		"unordered":        {groups{"a": {0, 1}, "u": {0, 1}}, ranks{"a:barrier? u:barrier?", "u:barrier? a:barrier?"}, "stalled a#1 []; stalled u#1 []", "!orders"},
		"an open triangle": {triangle, ranks{"a:barrier? c:barrier?", ab, "b:barrier? c:barrier?"}, "stalled a#1 []; (blocked b#1 []); (blocked c#1 [])", "!orders"},
		"recovering": {groups{"a": {0, 1, 2}, "b": {0, 1}}, ranks{"a:barrier? t:9 abort:a dump t:10 b:barrier?", "t:9 fail:a dump t:10 b:barrier?", "-"},
			"absent a#1 [1] skipped; no-dump a#1 [2]; stalled b#1 []", "!orders"},
	})
}

func TestBlameGoesToTheCause(t *testing.T) {
	check(t, map[string]scenario{
		"stuck in another group": {chain, ranks{"a:barrier?", "b:all-reduce?", ""}, "absent b#1 [2] skipped; (blocked a#1 [2])",
			`barrier #1 of group "a" waits for rank 1, stuck in all-reduce #1 of group "b"`},
		"not stuck there":   {chain, ranks{"a:barrier?", "b:all-reduce", "b:all-reduce"}, "absent a#1 [1] skipped", "!stuck"},
		"queued behind it":  {chain, ranks{"a:barrier?", "b:barrier? a:barrier?", "-"}, "no-dump b#1 [2]; (blocked a#1 [2])", "stuck in"},
		"closed, once free": {chain, ranks{"a:barrier?", "b:barrier? t:60 abort:b close:a", "-"}, "no-dump b#1 [2]; (blocked a#1 [2])", "!closed"},
		"late, once free": {chain, ranks{"a:barrier? t:60 abort:a", "b:barrier? t:60 abort:b dump t:61 a:barrier? abort:a", "-"},
			"no-dump b#1 [2]; (blocked a#1 [2])", "!late"},
		"three deep": {groups{"a": {0, 1}, "b": {1, 2}, "c": {2, 3}}, ranks{"a:barrier?", "b:barrier?", "c:barrier?", "-"},
			"no-dump c#1 [3]; (blocked a#1 [3]); (blocked b#1 [3])", "no dump from rank 3 (group rank 1)"},
		"an old failure": {chain, ranks{"t:900 a:barrier?", "b:barrier? t:60 abort:b dump t:960", "-"}, "absent a#1 [1] skipped; no-dump b#1 [2]", "!stuck"},
		"unordered work": {groups{"a": {0, 1}, "u": {1, 2}}, ranks{"a:barrier?", "u:recv@1?", ""}, "absent a#1 [1] skipped; unmatched u#1 [2]", "!stuck"},
		"own work":       {two, ranks{"a:barrier?", "a:own?"}, "stalled a#0 [1]; (blocked a#1 [1])", "the application's own work on rank 1"},
		"an abort spreads": {twice, ranks{"a:barrier? t:60 fail:a dump t:61 abort:a fail:b", "t:61 fail:a fail:b"},
			"absent a#1 [1] skipped; (failed b#0 [])", "failed on ranks 0, 1"},
	})
}

func TestAllArrived(t *testing.T) {
	check(t, map[string]scenario{
		"and agree":      {two, ranks{"a:barrier?", "a:barrier?"}, "stalled a#1 []", "all ranks arrived\nnetwork\nearlier kernel\n!launching"},
		"one launching":  {three, ranks{"a:barrier?", "a:barrier!", "a:barrier?"}, "stalled a#1 [1]", "Still launching: rank 1."},
		"nothing waits":  {two, ranks{"a:barrier~ fail:a", "-"}, "failed a#0 [1]", "timed out\nno dump from rank 1"},
		"failed and not": {twice, ranks{"a:barrier b:barrier fail:b", "a:barrier b:barrier"}, "failed b#0 []", "failed on rank 0"},
	})
}

func TestDumpsThatDoNotBelong(t *testing.T) {
	assert.Equal(t, "Read 0 dumps of 0 devices, with 0 groups.\n", flight.Analyze().String())

	dumps := run(two, "t:1 a:barrier?", "t:1")
	again, larger := record(two, 1, "a:barrier?")[0], record(three, 2, "")[0]
	again.Recorder = "another"
	r := flight.Analyze(append(dumps, nil, &flight.Dump{}, again, larger)...)
	assert.Equal(t, "absent a#1 [1] skipped", summary(r))
	require.Len(t, r.Notes, 4)
	for i, want := range []string{"dump 2 is left out: it is nil", "dump 3 is left out: it has no recorder", "pid 101", "pid 102"} {
		assert.Contains(t, r.Notes[i], want)
	}
}

func TestNamesCannotCommandTheTerminal(t *testing.T) {
	const bad = "\x1b[2J\u009b\u202e\r\x7f"
	dumps := run(two, "a:barrier? fail:a", "a:all-reduce? fail:a")
	for _, d := range dumps {
		d.Host, d.Groups[0].Failure, d.Groups[0].Name, d.Groups[0].ID, d.Ops[0].Group = bad, bad, bad, bad, bad
		d.Ops[0].Kind += bad
	}
	twin := *dumps[0]
	twin.Recorder = "twin"
	r := flight.Analyze(append(dumps, &twin)...)
	asJSON, err := json.Marshal(r)
	require.NoError(t, err)
	for _, text := range []string{r.String(), string(asJSON)} {
		assert.False(t, strings.ContainsAny(text, "\x1b\u009b\u202e\r\x7f"), "%q", text)
		assert.Contains(t, text, `x1b[2J`)
	}
}
