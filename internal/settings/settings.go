// Package settings gives meaning to the keys of a settings string, such as "policy:torch,max_split_size_mb:128".
// Package conf reads the string's grammar. One table, in keys.go, has every key.
package settings

import (
	"fmt"
	"slices"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/conf"
)

// Policy names a placement policy. It has the values of alloc.Policy.
type Policy uint8

// The policies.
const (
	Lean Policy = iota
	TorchPolicy
	Tight
)

var policyNames = []string{Lean: "lean", TorchPolicy: "torch", Tight: "tight"}

// Valid reports whether p is one of the policies.
func (p Policy) Valid() bool { return int(p) < len(policyNames) }

func (p Policy) String() string {
	if !p.Valid() {
		return fmt.Sprintf("Policy(%d)", uint8(p))
	}
	return policyNames[p]
}

// ParsePolicy returns the policy with the given name.
func ParsePolicy(name string) (Policy, error) {
	i := slices.Index(policyNames, name)
	if i < 0 {
		return 0, fmt.Errorf("no policy %.40q: choose lean, tight or torch", name)
	}
	return Policy(i), nil
}

// The defaults. Package alloc documents them.
const (
	DefaultTimeout  = 30 * time.Second
	DefaultPatience = time.Second
	DefaultLeeway   = 0.1
)

// Fixed is the settings that stay as they were when the allocator was made.
type Fixed struct {
	Policy            Policy
	Timeout, Patience time.Duration
	Leeway            float64
	Debug, Stacks     bool
	Pages             bool
	PromptFrees       bool
}

// Tuning is the settings that a running allocator can replace as a whole.
type Tuning struct {
	Torch    Torch
	Fraction float64   // This is the part of the device that may be reserved.
	ignored  []Ignored // These are the keys that were given, and that mean nothing under any policy.
	lastText string
}

// Ignored is a key that was accepted and has no effect.
type Ignored struct{ Key, Why string }

// Text returns the settings string for a snapshot. That is the last string that was applied,
// unless options or earlier strings have left a tuning that this string alone would not give.
func (t *Tuning) Text() string {
	alone := Default()
	if alone.Apply(t.lastText) != nil || alone.Torch != t.Torch {
		return t.Torch.text()
	}
	return t.lastText
}

// ForHost returns the tuning of pinned host memory, which only the pinned_ keys affect.
func (t *Tuning) ForHost() Tuning {
	s := t.Torch
	return Tuning{Fraction: 1, Torch: Torch{PinnedMaxRound: s.PinnedMaxRound, PinnedMaxCached: s.PinnedMaxCached, PinnedReserve: s.PinnedReserve}}
}

// Settings is all that a settings string can set.
type Settings struct {
	Fixed
	Tuning
	Limit   device.Size
	History int // This is the number of events to keep.
}

// Default returns the settings of an empty string.
func Default() Settings {
	return Settings{
		Fixed:  Fixed{Timeout: DefaultTimeout, Patience: DefaultPatience, Leeway: DefaultLeeway, Pages: true},
		Tuning: Tuning{Fraction: 1},
	}
}

// Check returns the error, if any, of applying text to the defaults. The error matches [device.ErrInvalid].
func Check(text string) error {
	s := Default()
	return Invalid(s.Apply(text))
}

// Invalid makes an error of this package match [device.ErrInvalid]. It returns nil for nil.
func Invalid(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("alloc: %w: %w", device.ErrInvalid, err)
}

// Apply applies a settings string. After an error, s is partly changed and must not be used.
func (s *Settings) Apply(text string) error {
	pairs, err := conf.Parse(text)
	if err != nil {
		return err
	}
	s.Torch.resetAsPyTorchDoes()
	s.lastText = text
	for _, pair := range pairs {
		if err := s.set(pair); err != nil {
			return err
		}
	}
	return s.Torch.validate()
}

// Validate checks the range of each value. It is for settings that options have changed, since Apply checks what a string sets.
func (s *Settings) Validate() error {
	switch {
	case !s.Policy.Valid():
		return fmt.Errorf("unknown policy %d", s.Policy)
	case s.Limit < 0:
		return fmt.Errorf("limit %d is negative", s.Limit)
	case s.History < 0:
		return fmt.Errorf("history %d is negative", s.History)
	case s.Timeout <= 0 || s.Patience < 0:
		return fmt.Errorf("timeout %v must be positive and patience %v not negative", s.Timeout, s.Patience)
	case !(s.Fraction >= 0 && s.Fraction <= 1):
		return fmt.Errorf("memory fraction %v is not from 0 to 1", s.Fraction)
	case !(s.Leeway >= 0 && s.Leeway <= 1):
		return fmt.Errorf("leeway %v is not from 0 to 1", s.Leeway)
	}
	return s.Torch.validate()
}

// Ineffective returns the keys that were given, and that have no effect on a pool with the given policy.
// The caller says whether the allocator has a limit or a memory fraction, and whether the pool has a limit.
func (t *Tuning) Ineffective(policy Policy, limited, poolLimited bool) []Ignored {
	list := slices.Clone(t.ignored)
	for _, key := range t.Torch.keys() {
		switch {
		case policy != TorchPolicy:
			list = append(list, Ignored{key, fmt.Sprintf("it tunes the torch policy, and this is %v", policy)})
		case !limited && (key == keyGC || key == keyThrow && !poolLimited):
			list = append(list, Ignored{key, "it needs a limit or per_process_memory_fraction"})
		case key == keyNonSplit && t.Torch.MaxSplitSize == 0:
			list = append(list, Ignored{key, "it needs " + keyMaxSplit})
		}
	}
	return list
}
