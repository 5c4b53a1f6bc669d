package main

import (
	"errors"
	"fmt"
	"os"
)

// victim is the failure to stage. A real program has no such thing.
type victim struct {
	rank, step int
	process    bool
}

var errStopped = errors.New("stopped")

func (v victim) check(size, steps int) error {
	switch {
	case size < 2:
		return errors.New("it takes two ranks for one to survive")
	case v.rank < 0 || v.rank >= size:
		return fmt.Errorf("-victim must be from 0 to %d", size-1)
	case v.step < 0 || v.step >= steps:
		return fmt.Errorf("-at must be one of the %d steps, which count from 0", steps)
	}
	return nil
}

// strike sends this process SIGKILL. A rank that shares its process is told to stop instead.
func (v victim) strike() error {
	if !v.process {
		return errStopped
	}
	self, err := os.FindProcess(os.Getpid())
	if err != nil {
		return err
	}
	return self.Kill()
}
