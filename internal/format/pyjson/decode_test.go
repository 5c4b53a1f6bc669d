package pyjson_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/pyjson"
	"github.com/segalloc/segalloc/internal/format/tree"
)

func encode(e tree.Encoder, doc *tree.Doc, v tree.Value) {
	if v.Kind() < tree.List {
		doc.Scalar(e, v)
		return
	}
	e.Begin(v.Kind())
	for _, item := range doc.Items(v) {
		encode(e, doc, item)
	}
	for key, item := range doc.Pairs(v) {
		e.Key(doc.Text(key))
		encode(e, doc, item)
	}
	e.End()
}

// Whatever the standard library takes means the same here, however the stream is cut up.
func FuzzAgainstEncodingJSON(f *testing.F) {
	f.Add([]byte(` {"a\\": [0, -1, 1.5e3, 576460752303423488, 18446744073709551616, true, null, {}], "\"\u00e9\ud83d\ude00\n": "\\\""} `))
	f.Add([]byte("[" + strings.Repeat(`"x",`, tree.Batch) + "{" + strings.Repeat(`"k":1,`, tree.Batch/2-1) + `"k":2}]`))
	f.Fuzz(func(t *testing.T, text []byte) {
		var want, got any
		valid := json.Unmarshal(text, &want) == nil && utf8.Valid(text)
		for _, in := range []*input.Window{input.Of(text), input.New(iotest.OneByteReader(bytes.NewReader(text)))} {
			doc := tree.New(nil)
			root, err := pyjson.Decode(in, doc)
			if !valid || errors.Is(err, budget.ErrLimit) {
				continue
			}
			require.NoError(t, err)
			e := pyjson.NewEncoder(nil)
			encode(e, doc, root)
			require.NoError(t, json.Unmarshal(e.Take(), &got))
			require.Equal(t, want, got)
		}
	})
}
