package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
)

// unit says how a kind of figure is printed, and which of several is the worst.
type unit struct {
	format string
	worst  func([]float64) float64
}

var (
	share = unit{"%.1f%%", slices.Min[[]float64]}
	count = unit{"%.0f", slices.Max[[]float64]}
	limit = unit{"%.0f%%", slices.Max[[]float64]}
)

type cell struct {
	title string // This is the title of the cell's column.
	unit
	value float64
}

// table prints each row as it comes, since a search for limits can take minutes.
type table struct {
	out  io.Writer
	rows [][]cell
}

func (t *table) add(name string, row []cell) {
	if len(t.rows) == 0 {
		t.print("workload", row, func(c cell) string { return c.title })
		_, _ = fmt.Fprintln(t.out, "|---"+strings.Repeat("|--:", len(row))+"|")
	}
	t.rows = append(t.rows, row)
	t.print(name, row, cell.figure)
}

// summarize prints the rows that sum up each column.
func (t *table) summarize() {
	var means, medians, worsts []cell
	for i, c := range t.rows[0] {
		var column []float64
		for _, row := range t.rows {
			column = append(column, row[i].value)
		}
		means = append(means, cell{unit: c.unit, value: mean(column)})
		medians = append(medians, cell{unit: c.unit, value: median(column)})
		worsts = append(worsts, cell{unit: c.unit, value: c.worst(column)})
	}
	t.print("mean", means, cell.figure)
	t.print("median", medians, cell.figure)
	t.print("worst", worsts, cell.figure)
}

func (t *table) print(name string, row []cell, text func(cell) string) {
	texts := []string{name}
	for _, c := range row {
		texts = append(texts, text(c))
	}
	_, _ = fmt.Fprintf(t.out, "| %s |\n", strings.Join(texts, " | "))
}

func (c cell) figure() string { return fmt.Sprintf(c.format, c.value) }

func mean(values []float64) float64 {
	var sum float64
	for _, v := range values {
		sum += v
	}
	return sum / float64(len(values))
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	n := len(sorted)
	return (sorted[(n-1)/2] + sorted[n/2]) / 2
}
