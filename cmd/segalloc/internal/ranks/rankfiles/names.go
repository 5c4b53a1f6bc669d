package rankfiles

import (
	"cmp"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/internal/textfmt"
)

var (
	number = regexp.MustCompile(`\d+`)
	// rankWord matches the word "rank" with its number, and the word before it.
	rankWord = regexp.MustCompile(`(?i)([a-z]*)[-_]?rank[-_=. ]?(\d{1,6})(?:\D|$)`)
	// otherRank matches the words that make a rank something other than the place of a process in its job.
	otherRank = regexp.MustCompile(`(?i)^(local|node|group|lora|[tpdmec]p)$`)
	// bareNumber matches a word that ends in its only number, which a hash or a time seldom does.
	bareNumber = regexp.MustCompile(`^[A-Za-z]*(\d+)$`)
	word       = regexp.MustCompile(`[A-Za-z\d]+`)
	// ownDump matches the name of an automatic dump: the cause, then the host, rank, process and time, then a random tag.
	ownDump = regexp.MustCompile(`(segalloc-[a-z]+)-[^/]*-\d{8}T\d{6}Z(-[a-z\d]+)\.[^/]*$`)
	// stepWord matches the end of a text that a count of steps follows.
	stepWord = regexp.MustCompile(`(?i)(iter|iteration|step|epoch|batch|checkpoint|ckpt)s?[-_=. ]?$`)
)

// span is where a number is in a path.
type span struct{ from, to int }

// identify fills in the name, rank and round of each file.
func identify(files []*File) {
	slices.SortStableFunc(files, func(x, y *File) int { return compareNaturally(x.Path, y.Path) })
	shared := sharedFolder(files)
	for _, f := range files {
		f.Name = strings.TrimPrefix(f.Path, shared)
	}
	// A "rank16" in a folder that all the files share cannot tell them apart, so it counts last.
	spans := writtenRanks(files, len(shared))
	if len(spans) == 0 {
		spans = bareRanks(files, len(shared))
	}
	if len(spans) == 0 && len(files) == 1 {
		parent, _ := filepath.Split(strings.TrimSuffix(shared, string(filepath.Separator)))
		spans = writtenRanks(files, len(parent))
	}
	for f, at := range spans {
		rank, _ := strconv.Atoi(f.Path[at.from:at.to]) // It is a few digits.
		f.Rank = &rank
	}
	findRounds(files, func(f *File) string {
		at := spans[f]
		return strings.TrimPrefix(f.Path[:at.from]+"*"+f.Path[at.to:], shared)
	})
}

// sharedFolder returns the longest start of all the paths that ends in a separator.
func sharedFolder(files []*File) (shared string) {
	for i, f := range files {
		if i == 0 {
			shared, _ = filepath.Split(f.Path)
		}
		for !strings.HasPrefix(f.Path, shared) {
			shared, _ = filepath.Split(shared[:len(shared)-1])
		}
	}
	return shared
}

// writtenRanks finds the last rank that each path spells out after its first few bytes.
func writtenRanks(files []*File, skipped int) map[*File]span {
	spans := map[*File]span{}
	for _, f := range files {
		rest := withoutTag(f.Path[skipped:])
		for _, m := range rankWord.FindAllStringSubmatchIndex(rest, -1) {
			if !otherRank.MatchString(rest[m[2]:m[3]]) {
				spans[f] = span{skipped + m[4], skipped + m[5]}
			}
		}
	}
	return spans
}

// withoutTag cuts a path short before the random tag of an automatic dump, whose letters could spell a rank.
func withoutTag(path string) string {
	if m := ownDump.FindStringSubmatchIndex(path); m != nil {
		return path[:m[4]]
	}
	return path
}

// bareNumbers returns the numbers that may be ranks in a path, after its first few bytes.
func bareNumbers(path string, skipped int) (spans []span) {
	rest := withoutTag(path[skipped:])
	for _, at := range word.FindAllStringIndex(rest, -1) {
		if m := bareNumber.FindStringSubmatch(rest[at[0]:at[1]]); m != nil {
			end := skipped + at[1]
			spans = append(spans, span{end - len(m[1]), end})
		}
	}
	return spans
}

// bareRanks finds ranks in names such as snapshot.3.pickle. It takes the last number of the paths that
// counts from 0, with few gaps, and does not count steps. Sizes, times and process IDs do not count so.
func bareRanks(files []*File, skipped int) map[*File]span {
	numbers := map[*File][]span{}
	most := 0
	for _, f := range files {
		numbers[f] = bareNumbers(f.Path, skipped)
		most = max(most, len(numbers[f]))
	}
	for fromEnd := 1; fromEnd <= most; fromEnd++ {
		spans := map[*File]span{}
		values := map[int]bool{}
		highest := 0
		for _, f := range files {
			if len(numbers[f]) < fromEnd {
				continue
			}
			at := numbers[f][len(numbers[f])-fromEnd]
			value, err := strconv.Atoi(f.Path[at.from:at.to])
			if err == nil && !stepWord.MatchString(f.Path[:at.from]) {
				spans[f] = at
				values[value] = true
				highest = max(highest, value)
			}
		}
		if values[0] && len(values) > 1 && highest < 2*len(values) {
			return spans
		}
	}
	return nil
}

// findRounds sets apart the files that were written together, if some rank has several. The files are in
// natural order, and pattern gives the name of one with a star for its rank.
func findRounds(files []*File, pattern func(*File) string) {
	ranked := slices.DeleteFunc(slices.Clone(files), func(f *File) bool { return f.Rank == nil })
	ranks := map[int]bool{}
	patterns := map[string]bool{}
	for _, f := range ranked {
		ranks[*f.Rank] = true
		patterns[pattern(f)] = true
	}
	if len(ranks) == len(ranked) {
		return
	}
	type place struct {
		folder string
		rank   int
	}
	earlier := map[place]int{}
	for _, f := range ranked {
		f.Round = pattern(f)
		if len(patterns) == len(ranked) && len(ranks) > 1 {
			// Each name has something of its own, such as a time, so the n-th files of the ranks go together.
			folder, _ := filepath.Split(f.Round)
			at := place{folder, *f.Rank}
			earlier[at]++
			f.Round = fmt.Sprintf("%sdump %d", folder, earlier[at])
		}
	}
	shortenRounds(ranked)
}

// shortenRounds names a round after its folder, if the folder has no other.
func shortenRounds(files []*File) {
	roundOf := map[string]string{}
	mixed := map[string]bool{".": true}
	for _, f := range files {
		folder := filepath.Dir(f.Round)
		if other, seen := roundOf[folder]; seen && other != f.Round {
			mixed[folder] = true
		}
		roundOf[folder] = f.Round
	}
	for _, f := range files {
		if folder := filepath.Dir(f.Round); !mixed[folder] {
			f.Round = folder
		}
	}
}

// CountsSteps reports whether the file's round is named after a step of the program, so that rounds follow each other in time.
func (f File) CountsSteps() bool {
	return slices.ContainsFunc(number.FindAllStringIndex(f.Round, -1), func(at []int) bool { return stepWord.MatchString(f.Round[:at[0]]) })
}

// shape returns a name without its numbers, which is the same for the ranks of a job.
func shape(name string) string {
	if m := ownDump.FindStringSubmatch(name); m != nil {
		return m[1]
	}
	return number.ReplaceAllString(name, "0")
}

// compareFiles puts the files that have no rank last.
func compareFiles(x, y File) int {
	switch {
	case x.Rank != nil && y.Rank != nil:
		return cmp.Or(compareNaturally(x.Round, y.Round), cmp.Compare(*x.Rank, *y.Rank))
	case x.Rank != nil:
		return -1
	case y.Rank != nil:
		return 1
	}
	return compareNaturally(x.Path, y.Path)
}

// compareNaturally orders numbers by their value, so that 10 comes after 9.
func compareNaturally(x, y string) int {
	padded := func(text string) string {
		return number.ReplaceAllStringFunc(text, func(digits string) string { return fmt.Sprintf("%020s", digits) })
	}
	if x == y {
		return 0
	}
	return cmp.Or(cmp.Compare(padded(x), padded(y)), cmp.Compare(x, y))
}

// Describe returns what a sentence calls some files: "ranks 0-3" if they are ranks of one round, and else their names.
func Describe(files ...File) string {
	var ranks []int
	var names []string
	for _, f := range files {
		names = append(names, f.Name)
		if f.Rank != nil && f.Round == files[0].Round {
			ranks = append(ranks, *f.Rank)
		}
	}
	if len(ranks) < len(files) {
		return someOf(names)
	}
	return textfmt.Ranks(ranks) + inRound(files[0].Round)
}

func inRound(round string) string {
	if round == "" {
		return ""
	}
	return " (" + round + ")"
}

// someOf lists the first few names, and counts the rest.
func someOf(names []string) string {
	const most = 4
	if len(names) <= most {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
}
