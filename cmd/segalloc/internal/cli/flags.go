package cli

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/device"
)

const (
	ncclUsage = "the NCCL `library` to load (default: $SEGALLOC_NCCL, or else libnccl.so.2)"
	skipUsage = "pass over the frames whose file or function contains this `text`; repeat it, or use commas"
)

// checkedFlag is a flag whose value is checked as the command line is parsed, so that a bad one is a usage error.
type checkedFlag struct {
	kind string // what the help calls its value
	set  func(text string) error
}

func (f checkedFlag) Set(text string) error { return f.set(text) }
func (f checkedFlag) Type() string          { return f.kind }
func (checkedFlag) String() string          { return "" }

// deviceFlag adds --device, the ordinal of one of a file's devices. Without it, *ordinal stays nil.
func deviceFlag(cmd *cobra.Command, ordinal **int, usage string) {
	cmd.Flags().Var(checkedFlag{"int", func(text string) error {
		n, err := strconv.Atoi(text)
		if err != nil || n < 0 {
			return errors.New("devices are numbered from 0")
		}
		*ordinal = &n
		return nil
	}}, "device", usage)
}

// sizeFlag adds a flag that takes bytes, or a size such as 8GiB. It refuses 0, so that 0 means that it was not given.
func sizeFlag(cmd *cobra.Command, size *device.Size, name, usage string) {
	cmd.Flags().Var(checkedFlag{"size", func(text string) (err error) {
		if *size, err = device.ParseSize(text); err == nil && *size == 0 {
			return errors.New("nothing fits in that; give more, or leave the flag out")
		}
		return err
	}}, name, usage)
}

// choiceFlag adds a flag that takes one of some words. They take the place of the %s in usage.
func choiceFlag[T ~string](cmd *cobra.Command, value *T, name, usage string, choices ...T) {
	names := texts(choices)
	list := strings.Join(names[:len(names)-1], ", ") + " or " + names[len(names)-1]
	cmd.Flags().Var(checkedFlag{"string", func(text string) error {
		if *value = T(text); !slices.Contains(choices, *value) {
			return errors.New("choose " + list)
		}
		return nil
	}}, name, fmt.Sprintf(usage, list))
	completeFlag(cmd, name, oneOf(choices...))
}

func texts[T ~string](values []T) []string {
	names := make([]string, len(values))
	for i, v := range values {
		names[i] = string(v)
	}
	return names
}
