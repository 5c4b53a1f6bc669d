package rmmlog

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/segalloc/segalloc/device"
)

// What a spreadsheet makes of a whole number.
var (
	zeroDecimals = regexp.MustCompile(`[.,]0{1,2}$`)
	grouped      = regexp.MustCompile(`^[1-9]\d{0,2}((,\d{3})+|(\.\d{3})+|([ '’\x{a0}\x{202f}]\d{3})+)$`)
	ambiguous    = regexp.MustCompile(`^[1-9]\d{0,2}[.,]000$`)
	scientific   = regexp.MustCompile(`^(\d)(?:[.,](\d+))?e\+(\d{1,2})$`)
	notDigit     = regexp.MustCompile(`\D`)
)

// errorCell is what a spreadsheet shows in place of a value, such as #N/A, #REF! or ####.
var errorCell = regexp.MustCompile(`^#[^\s\p{Ll}\d][^\s\p{Ll}]*$`)

const asText = "import the column as text, or use the log as RMM wrote it"

func parseSize(field string) (device.Size, error) {
	digits := normal(field)
	if n, err := strconv.ParseUint(digits, 10, 63); err == nil {
		return device.Size(n), nil
	}
	digits = zeroDecimals.ReplaceAllString(digits, "")
	if m := scientific.FindStringSubmatch(digits); m != nil {
		places, _ := strconv.Atoi(m[3]) // two digits
		if len(m[2]) < places || strings.Trim(m[2][places:], "0") != "" {
			return 0, fmt.Errorf("the size %+.40q is in scientific notation, which has lost digits; %s", field, asText)
		}
		digits = m[1] + m[2][:places]
	} else if ambiguous.MatchString(digits) {
		return 0, fmt.Errorf("the size %+.40q may have a thousands separator or three decimals; %s", field, asText)
	} else if grouped.MatchString(digits) {
		digits = notDigit.ReplaceAllString(digits, "")
	}
	n, err := strconv.ParseUint(digits, 10, 63)
	if err != nil {
		return 0, fmt.Errorf("the size %+.40q is not a whole number of bytes", field)
	}
	return device.Size(n), nil
}

func parseHex(what, field string) (uint64, error) {
	digits := strings.TrimPrefix(normal(field), "0x")
	if digits == "(nil)" {
		return 0, nil
	}
	n, err := strconv.ParseUint(digits, 16, 64)
	if err != nil {
		n, err = strconv.ParseUint(zeroDecimals.ReplaceAllString(digits, ""), 16, 64)
	}
	switch {
	case err == nil:
		return n, nil
	case scientific.MatchString(digits):
		return 0, fmt.Errorf("the %s %+.40q is not hexadecimal: a spreadsheet took it for a number; %s", what, field, asText)
	default:
		return 0, fmt.Errorf("the %s %+.40q is not hexadecimal", what, field)
	}
}

// clock reads times of day. A log has no date, so they count from the midnight before it began.
type clock struct {
	days, last time.Duration
	broken     bool // some row has no time, so none is to be trusted
}

func (c *clock) read(field string) int64 {
	const day, whole = 24 * time.Hour, len("15:04:05")
	if c.broken {
		return 0
	}
	text := strings.TrimSpace(field)
	if len(text) > whole && text[whole] == ':' { // older versions put a colon before the microseconds
		text = text[:whole] + "." + text[whole+1:]
	}
	t, err := time.Parse(time.TimeOnly, text)
	if err != nil {
		c.broken = true
		return 0
	}
	now := t.Sub(t.Truncate(day))
	if now < c.last-day/2 {
		c.days += day
	} else if now > c.last+day/2 && c.days > 0 { // another thread's row from just before midnight
		c.days -= day
	}
	c.last = now
	return (c.days + now).Microseconds()
}
