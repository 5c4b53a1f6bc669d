package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/version"
	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

func versionCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:  "version",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return emit(cmd, versionReport{version.Current(), snapfile.Version, flight.Version}, asJSON)
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

type versionReport struct {
	version.Build
	SnapshotFormat int `json:"snapshot_format"`
	FlightFormat   int `json:"flight_format"`
}

func (r versionReport) String() string {
	var text strings.Builder
	row := func(name, value string) { fmt.Fprintf(&text, "%-10s%s\n", name, value) }
	row("segalloc", r.Version)
	switch {
	case r.Modified:
		row("commit", r.Commit+", with changes")
	case r.Commit != "":
		row("commit", r.Commit)
	case r.Version == version.Unknown:
		row("commit", "not recorded; go build -buildvcs=true records it, in a git checkout")
	}
	row("built", r.Go+" for "+r.OS+"/"+r.Arch)
	if r.NVML {
		row("NVML", "yes, if the driver has it")
	} else {
		row("NVML", "no; that needs a build for Linux with cgo")
	}
	row("formats", fmt.Sprintf("snapshot %d, flight dump %d", r.SnapshotFormat, r.FlightFormat))
	return text.String()
}
