package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
	"github.com/bulkhead-vm/bulkhead/internal/sys/size"
	"github.com/bulkhead-vm/bulkhead/internal/sys/text"
)

const (
	recipeFile     = "template.json"
	maxRecipeBytes = 1 << 20
)

func newTemplateBuildCommand() *cobra.Command {
	var f buildFlags
	cmd := withStore(&cobra.Command{
		Use:   "build FOLDER...",
		Short: "Build each folder's Dockerfile, and make it a template of the folder's name",
		Long: `Build each folder's Dockerfile, and make it a template of the folder's name. Its ` + recipeFile + `,
if it has one, may give "cpus", "memory", "disk", "start", "ready" and "public".`,
		Example: "  bulkhead template build --allow public templates/*/",
		Args:    cobra.MinimumNArgs(1),
	}, func(cmd *cobra.Command, s store, folders []string) (err error) {
		all := make([]api.Template, len(folders))
		for i, folder := range folders {
			if all[i], err = readRecipe(folder); err != nil {
				return err
			}
		}
		for i, folder := range folders {
			if err := buildTemplate(cmd, s, &f, folder, all[i]); err != nil {
				return err
			}
		}
		return nil
	})
	f.register(cmd.Flags())
	return cmd
}

// readRecipe returns a folder's template, whose image has yet to be built.
func readRecipe(folder string) (t api.Template, err error) {
	absolute, err := filepath.Abs(folder)
	if err != nil {
		return t, err
	}
	path := filepath.Join(folder, recipeFile)
	data, err := readUpTo(path, maxRecipeBytes)
	if err == nil {
		t, err = parseRecipe(text.Decode(data))
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return t, fmt.Errorf("%s: %w", path, err)
	}
	t.Name = strings.ToLower(filepath.Base(absolute))
	t.Image = "template/" + t.Name
	return t, templates.Check(t)
}

func parseRecipe(content string) (t api.Template, err error) {
	var recipe struct {
		CPUs                       int
		Memory, Disk, Start, Ready string
		Public                     bool
	}
	decoder := json.NewDecoder(strings.NewReader(content))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&recipe); err != nil {
		return t, err
	}
	if decoder.More() {
		return t, errors.New("there is more after its closing brace")
	}
	t = api.Template{CPUs: recipe.CPUs, Start: recipe.Start, Ready: recipe.Ready, Public: recipe.Public}
	for bytes, written := range map[*int64]string{&t.Memory: recipe.Memory, &t.Disk: recipe.Disk} {
		if written == "" {
			continue
		}
		if *bytes, err = size.Parse(written); err != nil {
			return t, fmt.Errorf("%.40q: %w", written, err)
		}
	}
	return t, nil
}

func buildTemplate(cmd *cobra.Command, s store, f *buildFlags, folder string, t api.Template) (err error) {
	if t.Policy, err = f.network.Policy(); err != nil {
		return err
	}
	if t.Policy != nil {
		t.Policy.Secrets = nil // they are for the steps alone
	}
	t.CPUModel, _ = cmd.Flags().GetString("cpu-model")
	if _, err := f.build(cmd, s, api.Build{Names: []string{t.Image}, Context: folder, CPUs: t.CPUs, Memory: t.Memory}); err != nil {
		return err
	}
	if _, err := s.CreateTemplate(cmd.Context(), t); err != nil {
		return err
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), t.Name)
	return err
}
