package cli

import (
	"cmp"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/doctor"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/peakcheck"
	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/internal/analysis"
)

func help(t *testing.T, args ...string) string {
	var out, errOut strings.Builder
	require.Zero(t, Run(t.Context(), args, nil, &out, &errOut), "%v: %s", args, &errOut)
	return out.String()
}

// printed has the reports that each command prints with --json.
var printed = map[string][]report{
	"stats":   {&analysis.Summary{}, &ranks.Summary{}},
	"top":     {&analysis.Ranking{}, &ranks.Ranking{}},
	"explain": {&analysis.Explanation{}, &ranks.Explanation{}},
	"steps":   {&analysis.StepTable{}},
	"diff":    {&analysis.Difference{}},
	"check":   {&peakcheck.Report{}},
	"convert": {&conversion{}},
	"dump":    {&dumpReport{}},
	"replay":  {&replayReport{}},
	"doctor":  {&doctor.Report{}},
	"stress":  {&stressReport{}},
	"hang":    {flight.Report{}},
	"version": {versionReport{}},
}

// addJSONFields adds the names of all the fields that encoding/json can write for a type, at any depth.
func addJSONFields(names map[string]bool, of reflect.Type) {
	switch of.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		addJSONFields(names, of.Elem())
	case reflect.Struct:
		for field := range of.Fields() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if name == "-" || !field.IsExported() && !field.Anonymous {
				continue
			}
			if name != "" || !field.Anonymous {
				names[cmp.Or(name, field.Name)] = true
			}
			addJSONFields(names, field.Type)
		}
	default:
	}
}

// fieldColumn matches the names at the start of a row of the topic. The further lines of a description are indented more.
var fieldColumn = regexp.MustCompile(`(?m)^ {2,12}([\w\[\]]+(?:, [\w\[\]]+)*)(?:  |$)`)

func TestTheHelpHasExactlyTheJSONFields(t *testing.T) {
	for _, cmd := range rootCommand().Commands() {
		if cmd.Flag("json") == nil {
			continue
		}
		require.Contains(t, printed, cmd.Name())
		fields, described := map[string]bool{}, map[string]bool{}
		for _, r := range printed[cmd.Name()] {
			addJSONFields(fields, reflect.TypeOf(r))
		}
		for _, row := range fieldColumn.FindAllStringSubmatch(help(t, "help", "json", cmd.Name()), -1) {
			for name := range strings.SplitSeq(row[1], ", ") {
				described[strings.TrimSuffix(name, "[]")] = true
			}
		}
		assert.ElementsMatch(t, slices.Collect(maps.Keys(fields)), slices.Collect(maps.Keys(described)), "A is what %s prints, and B its help", cmd.Name())
	}
}

func TestEachCommandHasItsWholeHelp(t *testing.T) {
	for _, cmd := range rootCommand().Commands() {
		if cmd.Hidden {
			continue
		}
		text := help(t, cmd.Name(), "--help")
		assert.Equal(t, text, help(t, "help", cmd.Name()))
		assert.Regexp(t, `(?s)\nExamples?:\n.*\nFlags:\n.*\nExit status`, text)
		assert.LessOrEqual(t, strings.Count(text, "\n"), 72, "the help of %s is too long; move a part into a topic", cmd.Name())
		if _, more, found := strings.Cut(text, "\nMore: segalloc help "); found {
			for topic := range strings.SplitSeq(more, "|") {
				help(t, append([]string{"help"}, strings.Fields(topic)...)...)
			}
		}
	}
}

func TestEveryTextIsListedAndFitsTheWidth(t *testing.T) {
	list := help(t, "--help")
	assert.Equal(t, list, help(t))
	assert.Equal(t, list, help(t, "help"))
	for _, name := range slices.Concat(commandNames(rootCommand()), topicNames(), []string{"completion", "help"}) {
		assert.Regexp(t, `\n  `+name+` +[A-Z]`, list)
		for line := range strings.SplitSeq(help(t, "help", name), "\n") {
			assert.LessOrEqual(t, len(line), helpWidth, "%s: %s", name, line)
			assert.NotContains(t, line, "{{")
		}
	}
}

func TestAnUnknownTopicIsAMistake(t *testing.T) {
	for _, args := range []string{"help nonsense", "help json launch", "help top json", "help ../commands/top"} {
		var out strings.Builder
		assert.Equal(t, exitUsage, Run(t.Context(), strings.Fields(args), nil, &out, &strings.Builder{}), args)
		assert.Empty(t, out.String(), args)
	}
}
