package input

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"io"
	"unicode/utf16"
	"unicode/utf8"
)

// Text returns a window on the text of in, in UTF-8 and without its byte-order mark.
func Text(in *Window) *Window {
	in.Fill(3)
	switch head := in.Rest(); {
	case bytes.HasPrefix(head, []byte("\xef\xbb\xbf")):
		in.Pos += 3
	case bytes.HasPrefix(head, []byte("\xff\xfe")):
		in.Pos += 2
		return New(&wideText{in: in, order: binary.LittleEndian})
	case bytes.HasPrefix(head, []byte("\xfe\xff")):
		in.Pos += 2
		return New(&wideText{in: in, order: binary.BigEndian})
	}
	return in
}

// wideText turns UTF-16 into UTF-8.
type wideText struct {
	in    *Window
	order binary.ByteOrder
	out   bytes.Buffer
}

func (t *wideText) Read(p []byte) (int, error) {
	for t.out.Len() < len(p) && t.in.Fill(2) {
		r := rune(t.order.Uint16(t.in.Rest()))
		t.in.Pos += 2
		if utf16.IsSurrogate(r) && t.in.Fill(2) {
			if r = utf16.DecodeRune(r, rune(t.order.Uint16(t.in.Rest()))); r != utf8.RuneError {
				t.in.Pos += 2
			}
		}
		t.out.WriteRune(r)
	}
	switch {
	case t.out.Len() > 0:
		return t.out.Read(p)
	case len(t.in.Rest()) > 0:
		return 0, cmp.Or(t.in.Err(), Truncated("the UTF-16 text", t.in.Offset()+1))
	default:
		return 0, cmp.Or(t.in.Err(), io.EOF)
	}
}
