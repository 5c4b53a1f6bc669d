package main

import (
	"context"
	"fmt"
	"regexp"
	"strings"

	"github.com/segalloc/segalloc/internal/cli"
)

// flagInHelp matches the short name, the long one and the kind of value.
var flagInHelp = regexp.MustCompile(`(?m)^  (?:(-\w), |    )(--[\w-]+)( \S+)?  `)

// commands lists the commands that a shell is offered, the flags in their help, and the fields of their JSON.
func commands(ctx context.Context) (lines []string, err error) {
	offers, err := output(ctx, "__completeNoDesc", "")
	if err != nil {
		return nil, err
	}
	for name := range strings.FieldsSeq(offers) {
		if strings.HasPrefix(name, ":") { // for the shell
			continue
		}
		help, err := output(ctx, name, "--help")
		if err != nil {
			return nil, err
		}
		lines = append(lines, "segalloc "+name)
		_, flags, _ := strings.Cut(help, "\nFlags:\n")
		for _, match := range flagInHelp.FindAllStringSubmatch(flags, -1) {
			short, long, kind := match[1], match[2], match[3]
			if long == "--help" {
				continue
			}
			line := "segalloc " + name + " " + long
			if kind != "" {
				line += " VALUE"
			}
			lines = append(lines, line)
			if long == "--json" {
				report, ok := cli.Reports[name]
				if !ok {
					return nil, fmt.Errorf("segalloc %s has --json, and is not in cli.Reports", name)
				}
				lines = append(lines, jsonFields(line+" prints ", report)...)
			}
			if short != "" {
				lines = append(lines, "segalloc "+name+" "+short+" is "+long)
			}
		}
	}
	return lines, nil
}

func output(ctx context.Context, args ...string) (string, error) {
	var stdout, stderr strings.Builder
	if cli.Run(ctx, args, strings.NewReader(""), &stdout, &stderr) != 0 {
		return "", fmt.Errorf("segalloc %s: %s", strings.Join(args, " "), &stderr)
	}
	return stdout.String(), nil
}
