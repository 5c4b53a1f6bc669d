package device_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
)

func TestDomains(t *testing.T) {
	at := func(machine string, cluster byte, clique uint32) device.Place {
		return device.Place{Machine: machine, Fabric: device.Fabric{Cluster: [16]byte{15: cluster}, Clique: clique}}
	}
	for name, c := range map[string]struct {
		places []device.Place
		want   [][]int
	}{
		"no ranks":                   {},
		"machines":                   {[]device.Place{at("b", 0, 0), at("a", 0, 0), at("b", 0, 0)}, [][]int{{0, 2}, {1}}},
		"a fabric joins machines":    {[]device.Place{at("a", 1, 0), at("b", 1, 0)}, [][]int{{0, 1}}},
		"cliques divide a machine":   {[]device.Place{at("a", 1, 1), at("a", 1, 2), at("a", 0, 0)}, [][]int{{0}, {1}, {2}}},
		"a clique with no cluster":   {[]device.Place{at("a", 0, 7), at("b", 0, 7), at("a", 0, 8)}, [][]int{{0, 2}, {1}}},
		"a machine without a name":   {[]device.Place{at("", 0, 0), at("", 1, 0), at("", 0, 0)}, [][]int{{0, 2}, {1}}},
		"one clique ID in two racks": {[]device.Place{at("a", 1, 7), at("b", 2, 7)}, [][]int{{0}, {1}}},
	} {
		assert.Equal(t, c.want, device.Domains(c.places), name)
	}
}

func TestFabricString(t *testing.T) {
	assert.Equal(t, "no fabric", device.Fabric{Clique: 7}.String())
	assert.Equal(t, "cluster 00ab0000-0000-0000-0000-000000000001, clique 7", device.Fabric{Cluster: [16]byte{1: 0xab, 15: 1}, Clique: 7}.String())
}
