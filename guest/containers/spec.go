package containers

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/trust"
)

// object is part of an OCI runtime configuration. What is not amended passes through as it came.
type object map[string]json.RawMessage

// hook is as in the OCI runtime specification's config.md.
type hook struct {
	Path string   `json:"path"`
	Args []string `json:"args"`
}

// edit decodes a field, which may be absent, and puts back what change makes of it.
func edit[T any](o object, field string, change func(*T) error) error {
	var value T
	if raw := o[field]; raw != nil {
		if err := json.Unmarshal(raw, &value); err != nil {
			return fmt.Errorf("%s: %w", field, err)
		}
	}
	if err := change(&value); err != nil {
		return err
	}
	var err error
	o[field], err = json.Marshal(value)
	return err
}

// addVariables leaves alone those that the image or the user has set.
func addVariables(process object) error {
	return edit(process, "env", func(env *[]string) error {
		for _, ours := range trust.Env() {
			name, _, _ := strings.Cut(ours, "=")
			if !slices.ContainsFunc(*env, func(theirs string) bool { return strings.HasPrefix(theirs, name+"=") }) {
				*env = append(*env, ours)
			}
		}
		return nil
	})
}

// amend adds the variables and the hooks, and returns the root that they are for.
func (f Files) amend(spec object, bundle string) (string, error) {
	root, err := rootOf(spec, bundle)
	if err != nil {
		return "", err
	}
	// Variables that named a missing file would take the public roots away too.
	if errors.Is(unix.Access(root, unix.W_OK), unix.EROFS) || f.isAmended(spec) {
		return "", nil
	}
	err = edit(spec, "process", func(process *object) error {
		if *process == nil {
			return errors.New("there is no process")
		}
		return addVariables(*process)
	})
	if err != nil {
		return "", err
	}
	return root, edit(spec, "hooks", func(hooks *map[string][]any) error {
		if *hooks == nil {
			*hooks = map[string][]any{}
		}
		for stage, job := range hookJobs {
			(*hooks)[stage] = append((*hooks)[stage], hook{f.Program, []string{f.Program, job}})
		}
		return nil
	})
}

func rootOf(spec object, bundle string) (string, error) {
	var root struct{ Path string }
	if err := json.Unmarshal(spec["root"], &root); err != nil || root.Path == "" {
		return "", errors.Join(errors.New("there is no root"), err)
	}
	if filepath.IsAbs(root.Path) {
		return root.Path, nil
	}
	return filepath.Join(bundle, root.Path), nil
}

// rootOfState reads what a runtime gives a hook.
func rootOfState(in io.Reader) (string, error) {
	var state struct{ Bundle string }
	if err := json.NewDecoder(in).Decode(&state); err != nil {
		return "", err
	}
	spec, err := readObject(filepath.Join(state.Bundle, "config.json"))
	if err != nil {
		return "", err
	}
	return rootOf(spec, state.Bundle)
}

func (f Files) isAmended(spec object) bool { return bytes.Contains(spec["hooks"], []byte(f.Program)) }

func readObject(path string) (o object, _ error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &o); err != nil || o == nil {
		return nil, errors.Join(fmt.Errorf("%q is not a JSON object", path), err)
	}
	return o, nil
}

// amendFile writes in place: an engine makes the file for one call of the runtime.
func amendFile(path string, change func(object) error) error {
	o, err := readObject(path)
	if err != nil {
		return err
	}
	if err := change(o); err != nil {
		return fmt.Errorf("%q: %w", path, err)
	}
	text, err := json.Marshal(o)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o600)
}
