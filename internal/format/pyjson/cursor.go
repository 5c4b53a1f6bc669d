package pyjson

import (
	"bytes"
	"cmp"
	"encoding/json"
	"iter"

	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/tree"
)

// Cursor walks through JSON that is too large to keep, and keeps only what its caller asks for.
// After its first error it finds every list and object empty. Close returns that error.
//
// Of a value that it skips, it checks only the quotes and the nesting. PyTorch's profiler
// writes its JSON by hand, and real traces have bare words and backslashes in fields that nobody needs.
type Cursor struct {
	decoder
	budget  *budget.Budget
	depth   int
	name    []byte // This is the name of the current member.
	charged int64  // The budget has been charged for the text up to here.
}

// NewCursor returns a cursor before the one value that in holds. It charges b for the time that it takes.
func NewCursor(in *input.Window, b *budget.Budget) *Cursor {
	return &Cursor{decoder: decoder{in: in}, budget: b}
}

// Peek returns the first byte of the next value, or 0 after an error.
func (c *Cursor) Peek() byte {
	if c.err != nil {
		return 0
	}
	return c.peek()
}

// Fail stops the cursor with the caller's error, unless err is nil or the cursor has one.
func (c *Cursor) Fail(err error) { c.fail(err) }

// Close checks that nothing follows the value, and returns the first error.
func (c *Cursor) Close() error {
	if c.skipSpace() {
		c.damaged("there is more after its end")
	}
	return cmp.Or(c.err, c.in.Err(), c.budget.Err())
}

// Members yields the name of each member of the next value. The loop's body must read or skip the
// member's value, and the name is valid until it has. If the value is not an object, it is skipped.
func (c *Cursor) Members() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for more := c.enter('{', '}'); more; more = c.advance('}') {
			if !c.readName() || !yield(c.name) {
				return
			}
		}
	}
}

// Items yields the index of each item of the next value. The loop's body
// must read or skip the item. If the value is not a list, it is skipped.
func (c *Cursor) Items() iter.Seq[int] {
	return func(yield func(int) bool) {
		more := c.enter('[', ']')
		for i := 0; more && yield(i); i++ {
			more = c.advance(']')
		}
	}
}

// enter moves into a list or an object, and reports whether it has anything in it.
func (c *Cursor) enter(opener, closer byte) bool {
	if c.Peek() != opener {
		c.Skip()
		return false
	}
	c.in.Pos++
	c.depth++
	return !c.leave(closer) && c.err == nil
}

func (c *Cursor) leave(closer byte) bool {
	if c.Peek() != closer {
		return false
	}
	c.in.Pos++
	c.depth--
	return true
}

// advance moves past what follows an item or a member, and reports whether there is another.
func (c *Cursor) advance(closer byte) bool {
	c.charge()
	if c.leave(closer) {
		return false
	}
	if c.Peek() != ',' {
		c.expected("a comma or " + string(closer))
		return false
	}
	c.in.Pos++
	return true
}

// charge counts the text that has been passed as work, which stops a gzip bomb that leaves nothing in memory.
func (c *Cursor) charge() {
	const stepWork = 16
	offset := c.in.Offset()
	if !c.budget.Work(stepWork + int(offset-c.charged)) {
		c.fail(c.budget.Err())
	}
	c.charged = offset
}

func (c *Cursor) readName() bool {
	if c.Peek() != '"' {
		c.expected("a key")
		return false
	}
	c.name = append(c.name[:0], c.Scalar()...)
	if c.Peek() != ':' {
		c.expected("a colon")
		return false
	}
	c.in.Pos++
	return true
}

// Scalar returns the next value: the contents of a string, or the spelling of a number or other word.
// The bytes are valid until the cursor's next call. It skips a list or an object, and returns nil.
func (c *Cursor) Scalar() []byte {
	switch c.Peek() {
	case '{', '[':
		c.Skip()
		return nil
	case '"':
		return c.contents()
	default:
		return c.bareWord()
	}
}

// contents reads a string. One with a bad escape, such as a Windows path, is taken as it is spelled.
func (c *Cursor) contents() []byte {
	const unescapeWork = 256
	quoted, escapes := c.quoted()
	if quoted == nil {
		return nil
	}
	c.in.Pos += len(quoted)
	if escapes {
		c.budget.Work(unescapeWork + 8*len(quoted))
		var text string
		if json.Unmarshal(quoted, &text) == nil {
			return []byte(text)
		}
	}
	return quoted[1 : len(quoted)-1]
}

func (c *Cursor) bareWord() []byte {
	for c.err == nil {
		rest := c.in.Rest()
		length := 0
		for length < len(rest) && (inWord(rest[length]) || rest[length] == '/') { // The profiler has written N/A without quotes.
			length++
		}
		switch {
		case length > tree.MaxNumber:
			c.fail(tree.ErrLongNumber)
		case length == len(rest):
			if !c.in.Fill(length + 1) {
				c.truncated()
			}
		case length == 0:
			c.expected("a value")
		default:
			c.in.Pos += length
			return rest[:length]
		}
	}
	return nil
}

// Skip passes over the next value.
func (c *Cursor) Skip() {
	if first := c.Peek(); first != '{' && first != '[' && first != '"' {
		c.bareWord()
		return
	}
	for open := 0; c.err == nil; c.charge() {
		rest := c.in.Rest()
		i := bytes.IndexAny(rest, `"{[]}`)
		if i < 0 {
			c.in.Pos += len(rest)
			c.peek() // This reads on, or finds the text cut short.
			continue
		}
		c.in.Pos += i
		switch rest[i] {
		case '"':
			quoted, _ := c.quoted()
			c.in.Pos += len(quoted)
		case '{', '[':
			c.in.Pos++
			open++
		default:
			c.in.Pos++
			open--
		}
		if open == 0 {
			return
		}
		if c.depth+open > tree.MaxDepth {
			c.fail(tree.ErrTooDeep)
		}
	}
}
