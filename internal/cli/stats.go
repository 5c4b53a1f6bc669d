package cli

import "github.com/spf13/cobra"

func statsCommand() *cobra.Command { return &cobra.Command{Use: "stats", Hidden: true} }
