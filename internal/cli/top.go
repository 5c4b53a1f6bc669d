package cli

import "github.com/spf13/cobra"

func topCommand() *cobra.Command { return &cobra.Command{Use: "top", Hidden: true} }
