package cli

import (
	"embed"
	"fmt"
	"io"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

// helpFiles has a text for each command and each topic. The first line of a text is its title, which the list of commands shows.
// In a command's text, {{flags}} stands for its flags, and {{commands}} for the list of commands and topics.
//
//go:embed help
var helpFiles embed.FS

const (
	commandsDir = "help/commands"
	topicsDir   = "help/topics"
	helpWidth   = 100
)

// helpText is the help of one command or topic.
type helpText struct{ title, body string }

func readHelp(dir, name string) (text helpText, found bool) {
	data, err := helpFiles.ReadFile(dir + "/" + name + ".txt")
	text.title, text.body, _ = strings.Cut(string(data), "\n\n")
	return text, err == nil
}

func topicNames() (names []string) {
	files, _ := fs.Glob(helpFiles, topicsDir+"/*.txt") // It fails only for a bad pattern.
	for _, file := range files {
		names = append(names, strings.TrimSuffix(path.Base(file), ".txt"))
	}
	return names
}

// addHelp gives root and its commands their texts, and adds the help command.
func addHelp(root *cobra.Command) {
	root.SetHelpCommand(&cobra.Command{
		Use:  "help [COMMAND | TOPIC]",
		Args: cobra.MaximumNArgs(2),
		RunE: runHelp,
		ValidArgsFunction: completeArgs(func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
			return oneOf(slices.Concat(commandNames(root), topicNames())...)(cmd, args, typed)
		}),
	})
	root.InitDefaultHelpCmd()
	for _, cmd := range root.Commands() {
		text, _ := readHelp(commandsDir, cmd.Name())
		cmd.Short = text.title
	}
	builtIn := root.HelpFunc()
	root.SetHelpFunc(func(cmd *cobra.Command, args []string) {
		if text, found := readHelp(commandsDir, cmd.Name()); found {
			_, _ = io.WriteString(cmd.OutOrStdout(), commandHelp(cmd, text)) // Cobra takes no error from here.
		} else {
			builtIn(cmd, args) // Cobra has its own text for the completion of each shell.
		}
	})
}

func commandNames(root *cobra.Command) (names []string) {
	for _, cmd := range root.Commands() {
		if !cmd.Hidden {
			names = append(names, cmd.Name())
		}
	}
	return names
}

func runHelp(help *cobra.Command, args []string) error {
	if len(args) > 0 {
		if topic, found := readHelp(topicsDir, args[0]); found {
			return printTopic(help.OutOrStdout(), topic, args[1:])
		}
	}
	cmd, rest, err := help.Root().Find(args)
	if err != nil || len(rest) > 0 {
		return usageError{fmt.Errorf("no command or topic is called %q; the topics are %s", strings.Join(args, " "), strings.Join(topicNames(), ", "))}
	}
	return cmd.Help()
}

func commandHelp(cmd *cobra.Command, text helpText) string {
	cmd.InitDefaultHelpFlag()
	usage := cmd.UseLine()
	if !cmd.HasParent() {
		usage = cmd.Name() + " COMMAND [flags]"
	}
	body := strings.NewReplacer(
		"{{flags}}\n", "Flags:\n"+cmd.LocalFlags().FlagUsagesWrapped(helpWidth),
		"{{commands}}\n", commandList(cmd.Root()),
	).Replace(text.body)
	return fmt.Sprintf("%s.\n\nUsage: %s\n\n%s", text.title, usage, body)
}

func commandList(root *cobra.Command) string {
	var list strings.Builder
	for _, group := range append(slices.Clip(root.Groups()), &cobra.Group{Title: "Other commands:"}) {
		fmt.Fprintln(&list, group.Title)
		for _, cmd := range root.Commands() {
			if cmd.GroupID == group.ID && !cmd.Hidden {
				fmt.Fprintf(&list, "  %-12s%s\n", cmd.Name(), cmd.Short)
			}
		}
		fmt.Fprintln(&list)
	}
	fmt.Fprintln(&list, "Help topics:")
	for _, name := range topicNames() {
		topic, _ := readHelp(topicsDir, name)
		fmt.Fprintf(&list, "  %-12s%s\n", name, topic.title)
	}
	return list.String()
}

// printTopic prints a whole topic, or the one part of it that is named.
func printTopic(out io.Writer, topic helpText, names []string) error {
	if len(names) > 0 {
		parts := topic.partsFor(names[0])
		if len(parts) == 0 {
			return usageError{fmt.Errorf("this topic has no part on %q", names[0])}
		}
		introduction, _, _ := strings.Cut(topic.body, "\n== ")
		topic.body = introduction + "\n" + strings.Join(parts, "\n")
	}
	_, err := fmt.Fprintf(out, "%s.\n\n%s", topic.title, topic.body)
	return err
}

var partReference = regexp.MustCompile(`the part "(\w+)"`)

// partsFor returns the part of a topic under the heading "== name ==", and then the parts that it refers to.
func (t helpText) partsFor(name string) (parts []string) {
	names := []string{name}
	for i := 0; i < len(names); i++ {
		heading := "== " + names[i] + " ==\n"
		_, rest, found := strings.Cut(t.body, heading)
		if !found {
			continue
		}
		part, _, _ := strings.Cut(rest, "\n== ")
		parts = append(parts, heading+part)
		for _, reference := range partReference.FindAllStringSubmatch(part, -1) {
			if !slices.Contains(names, reference[1]) {
				names = append(names, reference[1])
			}
		}
	}
	return parts
}
