package conf_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/conf"
)

var mistakes = map[string]string{
	",":           `stray "," at the start`,
	":1":          `stray ":" at the start`,
	"a:1,":        `stray "," after "a:1"`,
	"a:1,,b:2":    `stray "," after "a:1,"`,
	"a:1;b:2":     `stray ";" after "a:1"`,
	"a::1":        `stray ":" after "a:"`,
	"a:1\nb:2":    `stray ":" after "a:1b"`,
	"a:1]":        `stray "]" after "a:1"`,
	"a:[]":        `stray "]" after "a:["`,
	"a:[b:1,]":    `stray "]" after "a:[b:1,"`,
	"a:[b:1]c:2":  `stray "c" after "a:[b:1]"`,
	"a:[b:[c:1]]": `stray "[" after "a:[b:"`,
	"a:[b:1;c:2]": `stray ";" after "a:[b:1"`,
	"a:[b:1]，c:2": `stray "，" after "a:[b:1]"`,
	"a:[b:1":      `the list of "a" lacks its closing "]"`,
	"a":           `"a" is not a pair`,
	"a=1":         `"a=1" is not a pair`,
	"a:0,5":       `"5", after "a:0", is not a pair`,
	"a:":          `"a" has no value`,
	"a:,b:1":      `"a" has no value`,
}

func TestParse(t *testing.T) {
	pairs, err := conf.Parse(" a : 1 0,\r\n\tb:[ 64:2,\u00a0>:4 ] ")
	require.NoError(t, err)
	assert.Equal(t, []conf.Pair{{Key: "a", Value: "10"}, {Key: "b", List: []conf.Pair{{Key: "64", Value: "2"}, {Key: ">", Value: "4"}}}}, pairs)
	for text, want := range mistakes {
		_, err := conf.Parse(text)
		assert.ErrorContains(t, err, want, text)
	}
}

// Parse may drop white space and nothing else, and its errors stay short.
func FuzzParse(f *testing.F) {
	for text := range mistakes {
		f.Add(text)
	}
	f.Add("a:1, b:[c:2,>:3]")
	f.Add(strings.Repeat("a:1,", 1000) + strings.Repeat("x", 4000))
	f.Fuzz(func(t *testing.T, text string) {
		pairs, err := conf.Parse(text)
		if err != nil {
			require.Less(t, len(err.Error()), 2000)
			return
		}
		var parts []string
		for _, p := range pairs {
			require.NotEmpty(t, p.Key)
			require.NotEqual(t, p.Value == "", p.List == nil)
			parts = append(parts, p.String())
		}
		require.Equal(t, strings.Join(strings.Fields(text), ""), strings.Join(parts, ","))
	})
}

func TestNearest(t *testing.T) {
	for typo, want := range map[string]string{"limt": "limit", "POLICY": "policy", "policcy": "policy", "debug": "", "x": "", "": ""} {
		assert.Equal(t, want, conf.Nearest(typo, []string{"limit", "policy"}), typo)
	}
}
