package clock

const haveTicks = true

// ticks reads the time-stamp counter, without waiting for earlier instructions.
func ticks() uint64
