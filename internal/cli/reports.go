package cli

import (
	"reflect"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/internal/doctor"
	"github.com/segalloc/segalloc/snapshot/analysis"
)

// Reports is what each command prints under --json. Package frozen lists the fields from it.
var Reports = map[string]reflect.Type{
	"convert": reflect.TypeFor[*conversion](),
	"diff":    reflect.TypeFor[*analysis.Difference](),
	"doctor":  reflect.TypeFor[*doctor.Report](),
	"dump":    reflect.TypeFor[*dumpReport](),
	"explain": reflect.TypeFor[*analysis.Explanation](),
	"hang":    reflect.TypeFor[flight.Report](),
	"replay":  reflect.TypeFor[*replayReport](),
	"stats":   reflect.TypeFor[*analysis.Summary](),
	"stress":  reflect.TypeFor[*stressReport](),
	"top":     reflect.TypeFor[*analysis.Ranking](),
	"version": reflect.TypeFor[versionReport](),
}
