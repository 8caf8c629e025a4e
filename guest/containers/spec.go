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

// amend adds the variables and the hooks. bundle is the folder that a relative root is in.
func (f Files) amend(spec object, bundle string) error {
	var root struct{ Path string }
	if err := json.Unmarshal(spec["root"], &root); err != nil {
		return fmt.Errorf("root: %w", err)
	}
	if !filepath.IsAbs(root.Path) {
		root.Path = filepath.Join(bundle, root.Path)
	}
	// Variables that named a missing file would take the public roots away too.
	if errors.Is(unix.Access(root.Path, unix.W_OK), unix.EROFS) || f.isAmended(spec) {
		return nil
	}
	err := edit(spec, "process", func(process *object) error {
		if *process == nil {
			return errors.New("there is no process")
		}
		return addVariables(*process)
	})
	if err != nil {
		return err
	}
	return edit(spec, "hooks", func(hooks *map[string][]any) error {
		if *hooks == nil {
			*hooks = map[string][]any{}
		}
		for stage, job := range map[string]string{"createRuntime": jobTrust, "poststop": jobUntrust} {
			(*hooks)[stage] = append((*hooks)[stage], hook{f.Program, []string{f.Program, job, root.Path}})
		}
		return nil
	})
}

func (f Files) isAmended(spec object) bool { return bytes.Contains(spec["hooks"], []byte(f.Program)) }

func (f Files) amendStream(in io.Reader, out io.Writer) error {
	var spec object
	if err := json.NewDecoder(in).Decode(&spec); err != nil {
		return err
	}
	if err := f.amend(spec, ""); err != nil {
		return err
	}
	return json.NewEncoder(out).Encode(spec)
}

// amendFile writes in place: an engine makes the file for one call of the runtime.
func amendFile(path string, change func(object) error) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var o object
	if err := json.Unmarshal(text, &o); err != nil || o == nil {
		return errors.Join(fmt.Errorf("%q is not a JSON object", path), err)
	}
	if err := change(o); err != nil {
		return fmt.Errorf("%q: %w", path, err)
	}
	if text, err = json.Marshal(o); err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o600)
}
