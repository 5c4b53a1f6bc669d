package schema

import (
	"strings"

	"github.com/segalloc/segalloc/internal/conf"
	"github.com/segalloc/segalloc/internal/settings"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// cutMark returns segalloc's settings, if a settings string has the mark of the PyTorch plug-in.
// PyTorch writes the plug-in's snapshots with none of our keys, so nothing else tells them from its own.
func cutMark(text string) (rest string, marked bool) {
	if first, rest, _ := strings.Cut(text, ","); first == "backend:segalloc" {
		return rest, true
	}
	return text, false
}

// devicesBySettings describes the devices of a file that has no list of them, as far as its settings do.
func devicesBySettings(snap *snapshot.Snapshot) (devices []snapshot.Device) {
	const longest = 4096 // This is far above all the keys together, and bounds what a file can cost.
	s := settings.Default()
	if len(snap.Settings) <= longest {
		pairs, _ := conf.Parse(snap.Settings) // A snapshot is worth reading even if its settings are not understood.
		for _, pair := range pairs {
			if with := s; with.Apply(pair.String()) == nil {
				s = with
			}
		}
	}
	for _, ordinal := range timeline.Devices(snap) {
		pools := []snapshot.Pool{{Name: "default", Policy: s.Policy.String()}}
		devices = append(devices, snapshot.Device{Ordinal: ordinal, Limit: s.Limit, Pools: pools})
	}
	return devices
}

// keepsMarked reports whether the Extra of allocator_settings has the marked form of a settings string.
func (o *object) keepsMarked(text string) bool {
	for name, v := range o.doc.Pairs(o.extra.dict) {
		if name.Name() == uint64(keyConf) {
			rest, marked := cutMark(o.doc.Text(v))
			return marked && rest == text
		}
	}
	return false
}
