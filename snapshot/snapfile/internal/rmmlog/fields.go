package rmmlog

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/segalloc/segalloc/device"
)

const asWritten = "if a spreadsheet has saved the log, use it as RMM wrote it"

func parseSize(field string) (device.Size, error) {
	n, err := strconv.ParseUint(strings.TrimSpace(field), 10, 63)
	if err != nil {
		return 0, fmt.Errorf("the size %+.40q is not a number of bytes in plain digits; %s", field, asWritten)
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
		return 0, fmt.Errorf("the %s %+.40q is not hexadecimal; %s", what, field, asWritten)
	}
	return n, nil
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
