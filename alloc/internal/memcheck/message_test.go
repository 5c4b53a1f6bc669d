package memcheck

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

func TestLeaksAreSummedByPlaceAndTheLargestComesFirst(t *testing.T) {
	here, there := trace.Frame{Function: "here", File: "a.go", Line: 1}, trace.Frame{Function: "there", File: "b.go", Line: 2}
	var leaks Leaks
	leaks.Add(device.KiB, "", []trace.Frame{here})
	leaks.Add(device.KiB, "weights", []trace.Frame{there})
	leaks.Add(2*device.KiB, "weights", []trace.Frame{there})
	assert.Equal(t, "4 KiB in 3 blocks"+
		"\n3 KiB in 2 blocks \"weights\", allocated at:\n\t"+there.String()+
		"\n1 KiB in 1 block, allocated at:\n\t"+here.String(), leaks.String())
}
