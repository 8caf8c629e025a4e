package trust

import (
	"bytes"
	"encoding/json"
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	firefoxPolicies = "/etc/firefox/policies/policies.json"
	// ownFirefoxPolicies is for Playwright's build, which reads only the file that it is told to.
	ownFirefoxPolicies = ownFolder + "/firefox.json"
	maxPolicies        = 1 << 20
)

// shippedPolicies are read only while there is no firefoxPolicies, so that starts as a copy.
var shippedPolicies = []string{
	"/usr/lib/firefox/distribution/policies.json", "/usr/lib/firefox-esr/distribution/policies.json",
	"/usr/lib64/firefox/distribution/policies.json", "/opt/firefox/distribution/policies.json",
}

var errPolicies = errors.New("not Firefox's policies, as JSON of at most 1 MiB")

func (in *installation) addToFirefox() error {
	own, err := editPolicies(nil, true)
	if err != nil {
		return err
	}
	return errors.Join(in.put(ownFirefoxPolicies, own, 0o644), in.addToFirefoxPolicies())
}

func (in *installation) addToFirefoxPolicies() error {
	before, err := in.read(firefoxPolicies)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return unlessAbsent(err)
	}
	base := before
	for _, shipped := range shippedPolicies {
		if base == nil {
			base, _ = in.read(shipped) // most have none
		}
	}
	merged, err := editPolicies(base, true)
	if err != nil || bytes.Equal(merged, before) {
		return in.failure("change", firefoxPolicies, err)
	}
	return in.replaceWhole(firefoxPolicies, before, merged)
}

func (in *installation) removeFromFirefox() error {
	err := in.edit(firefoxPolicies, func(old []byte) ([]byte, error) {
		if !bytes.Contains(old, []byte(caName)) {
			return old, nil
		}
		return editPolicies(old, false)
	})
	if errors.Is(err, errNotRegular) {
		err = nil
	}
	return errors.Join(unlessAbsent(err), in.unlink(ownFirefoxPolicies))
}

// editPolicies puts caFile in the list policies.Certificates.Install, or takes it out.
func editPolicies(text []byte, wanted bool) ([]byte, error) {
	top := map[string]any{}
	if body := bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\ufeff"))); len(body) > 0 {
		decoder := json.NewDecoder(bytes.NewReader(body))
		decoder.UseNumber()
		if len(body) > maxPolicies || !json.Valid(body) || decoder.Decode(&top) != nil || top == nil {
			return nil, errPolicies
		}
	}
	policies, ok := member(top, "policies", map[string]any{})
	if !ok {
		return nil, errPolicies
	}
	certificates, ok := member(policies, "Certificates", map[string]any{})
	if !ok {
		return nil, errPolicies
	}
	files, ok := member(certificates, "Install", []any{})
	if !ok {
		return nil, errPolicies
	}

	isOurs := func(file any) bool { return file == caFile }
	if slices.ContainsFunc(files, isOurs) == wanted {
		return text, nil
	}
	files = slices.DeleteFunc(files, isOurs)
	if wanted {
		files = append(files, caFile)
	}
	certificates["Install"] = files
	if len(files) == 0 {
		delete(certificates, "Install")
	}
	if len(certificates) == 0 {
		delete(policies, "Certificates")
	}
	out, err := json.MarshalIndent(top, "", "  ")
	return append(out, '\n'), err
}

// member returns a member of an object, which is given empty if it has none.
func member[T any](object map[string]any, name string, empty T) (value T, ok bool) {
	if object[name] == nil {
		object[name] = empty
	}
	value, ok = object[name].(T)
	return value, ok
}
