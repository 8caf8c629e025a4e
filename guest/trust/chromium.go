package trust

import (
	"encoding/base64"
	"errors"
)

// chromiumPolicy sorts early. Of two files that set one policy the later wins, and that should
// be the user's.
const chromiumPolicy = "/policies/managed/00-" + caName + ".json"

var chromiumFolders = []string{"/etc/chromium", "/etc/opt/chrome", "/etc/opt/chrome_for_testing"}

func (in *installation) addToChromium() (failures error) {
	policy := []byte(`{"CACertificates": ["` + base64.StdEncoding.EncodeToString(in.ca.der) + "\"]}\n")
	for _, folder := range chromiumFolders {
		failures = errors.Join(failures, in.put(folder+chromiumPolicy, policy, 0o644))
	}
	return failures
}

func (in *installation) removeFromChromium() (failures error) {
	for _, folder := range chromiumFolders {
		failures = errors.Join(failures, in.unlink(folder+chromiumPolicy))
	}
	return failures
}
