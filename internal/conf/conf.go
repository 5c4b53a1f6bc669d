// Package conf reads the grammar of PyTorch's allocator settings: pairs of
// key:value joined by commas, where a value may be a list of pairs in brackets.
// Like PyTorch it drops all white space. Unlike PyTorch it lets nothing else slip.
package conf

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Pair is one setting. It has a Value or a List.
type Pair struct {
	Key, Value string
	List       []Pair
}

// String formats p as it was written, less white space.
func (p Pair) String() string {
	if p.List == nil {
		return p.Key + ":" + p.Value
	}
	items := make([]string, len(p.List))
	for i, item := range p.List {
		items[i] = item.String()
	}
	return p.Key + ":[" + strings.Join(items, ",") + "]"
}

type parser struct {
	text string
	at   int
}

// Parse splits text into pairs. Its errors quote the part that is wrong.
func Parse(text string) ([]Pair, error) {
	p := parser{text: strings.Join(strings.Fields(text), "")}
	if p.text == "" {
		return nil, nil
	}
	pairs, err := p.pairs(false)
	if err == nil && p.at < len(p.text) {
		err = p.stray()
	}
	return pairs, err
}

func (p *parser) accept(c byte) bool {
	ok := p.at < len(p.text) && p.text[p.at] == c
	if ok {
		p.at++
	}
	return ok
}

func (p *parser) word() string {
	start := p.at
	for p.at < len(p.text) && !strings.ContainsRune(",:[];", rune(p.text[p.at])) {
		p.at++
	}
	return p.text[start:p.at]
}

// stray describes the separator at the parser's place, or the last if the text has ended.
func (p *parser) stray() error {
	at := min(p.at, len(p.text)-1)
	_, n := utf8.DecodeRuneInString(p.text[at:])
	if at == 0 {
		return fmt.Errorf("stray %q at the start", p.text[:n])
	}
	return fmt.Errorf("stray %q after %q: join key:value pairs with single commas", p.text[at:at+n], p.text[max(at-60, 0):at])
}

// notAPair describes a word with no colon. It may be the rest of the value before it, as in "0,5".
func notAPair(word string, before []Pair) error {
	if len(before) == 0 {
		return fmt.Errorf("%.80q is not a pair: write key:value", word)
	}
	return fmt.Errorf("%.80q, after %.80q, is not a pair: write key:value, with no comma in a value", word, before[len(before)-1].String())
}

func (p *parser) pairs(inList bool) (pairs []Pair, err error) {
	for more := true; more; more = p.accept(',') {
		pair := Pair{Key: p.word()}
		switch {
		case pair.Key == "":
			return nil, p.stray()
		case !p.accept(':'):
			return nil, notAPair(pair.Key, pairs)
		case !inList && p.accept('['):
			if pair.List, err = p.pairs(true); err != nil {
				return nil, err
			}
			if p.at == len(p.text) {
				return nil, fmt.Errorf("the list of %.80q lacks its closing \"]\"", pair.Key)
			}
			if !p.accept(']') {
				return nil, p.stray()
			}
		default:
			if pair.Value = p.word(); pair.Value == "" {
				if p.at < len(p.text) && strings.ContainsRune(":[", rune(p.text[p.at])) {
					return nil, p.stray()
				}
				return nil, fmt.Errorf("%.80q has no value", pair.Key)
			}
		}
		pairs = append(pairs, pair)
	}
	return pairs, nil
}

// Bool reads True or False.
func (p Pair) Bool() (bool, error) {
	if p.Value != "True" && p.Value != "False" {
		return false, errors.New("write True or False")
	}
	return p.Value == "True", nil
}

// Whole reads a whole number. One that is too large becomes most.
func (p Pair) Whole(most int64) (int64, error) {
	if p.Value == "" || strings.Trim(p.Value, "0123456789") != "" {
		return 0, errors.New("write a whole number, with no sign or unit")
	}
	n, _ := strconv.ParseInt(p.Value, 10, 64) // Beyond its range, ParseInt gives the largest value.
	return min(n, most), nil
}

// Fraction reads a number from 0 to 1.
func (p Pair) Fraction() (float64, error) {
	f, err := strconv.ParseFloat(p.Value, 64)
	if err != nil || !(f >= 0 && f <= 1) || strings.Contains(p.Value, "_") {
		return 0, errors.New("write a number from 0 to 1")
	}
	return f, nil
}

// Nearest returns the key that typo was most likely meant to be, or "" if none is near.
func Nearest(typo string, keys []string) (nearest string) {
	typo = strings.ToLower(typo)
	least := len(typo)/3 + 1
	for _, key := range keys {
		if len(typo) > 2*len(key) {
			continue
		}
		if d := distance(typo, key); d < least {
			nearest, least = key, d
		}
	}
	return nearest
}

// distance counts the bytes to insert, delete or change to make a into b.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
