package trust

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
)

const (
	recordFile    = ownFolder + "/record.json"
	recordVersion = 1
	// maxRecorded bounds the list of runtimes' stores. The search still finds most of the others.
	maxRecorded = 1024
)

// record is what Remove cannot tell from the files themselves. It is stored.
type record struct {
	Version int `json:"version"`
	// Folders were made, in this order.
	Folders []string `json:"folders,omitempty"`
	// Homes are those that Install found. The others have come from /etc/skel since.
	Homes []string `json:"homes,omitempty"`
	// Stores belong to Python environments and Java runtimes.
	Stores   []string      `json:"stores,omitempty"`
	Replaced []replacement `json:"replaced,omitempty"`
}

// replacement is a file of the root's that was written whole.
type replacement struct {
	Path string `json:"path"`
	// Before is null if there was no such file.
	Before []byte `json:"before"`
	// Sum is the SHA-1 of what was written, and tells whether it has been changed since.
	Sum []byte `json:"sum"`
}

// load returns nil if no CA is installed. It may return an error too, for a record that is lost.
func load(r root) (*installation, error) {
	text, err := r.read(caFile)
	if err != nil {
		return nil, unlessAbsent(err)
	}
	ca, err := parseCertificate(text)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged, so the CA that it held stays in the stores", caFile)
	}
	var stored record
	text, err = r.read(recordFile)
	if err == nil && (json.Unmarshal(text, &stored) != nil || stored.Version != recordVersion) {
		stored = record{}
		err = fmt.Errorf("%s is damaged or from a later Bulkhead, so some files that it lists may stay", recordFile)
	}
	return newInstallation(r, ca, &stored), unlessAbsent(err)
}

func (in *installation) save() error {
	in.record.Version = recordVersion
	text, err := json.Marshal(in.record)
	if err != nil {
		return err
	}
	return in.put(recordFile, text, 0o600)
}

func appendNew(list []string, item string) []string {
	if slices.Contains(list, item) {
		return list
	}
	return append(list, item)
}

func (rec *record) addFolder(folder string) { rec.Folders = appendNew(rec.Folders, folder) }

func (rec *record) addStore(store string) {
	rec.Stores = appendNew(rec.Stores, store)
	rec.Stores = rec.Stores[max(0, len(rec.Stores)-maxRecorded):]
}

// replaceWhole writes a file of the root's so that Remove can put back before, which is nil if
// there is no such file.
func (in *installation) replaceWhole(name string, before, data []byte) (err error) {
	if before == nil {
		err = in.put(in.follow(name), data, 0o644)
	} else {
		err = in.edit(name, func([]byte) ([]byte, error) { return data, nil })
	}
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(in.record.Replaced, func(r replacement) bool { return r.Path == name })
	in.record.Replaced = append(others, replacement{name, before, checksum(data)})
	return nil
}

// restoreReplaced leaves the files that have been changed since to the code for their format.
func (in *installation) restoreReplaced() (failures error) {
	for _, r := range in.record.Replaced {
		err := in.edit(r.Path, func(now []byte) ([]byte, error) {
			if bytes.Equal(checksum(now), r.Sum) {
				return r.Before, nil
			}
			return now, nil
		})
		failures = errors.Join(failures, unlessAbsent(err))
	}
	return failures
}

// removeFolders removes the folders that were made, if they are empty.
func (in *installation) removeFolders() {
	for _, folder := range slices.Backward(in.record.Folders) {
		if !in.adopted(folder) {
			in.removeIfEmpty(folder)
		}
	}
	in.removeIfEmpty(ownFolder)
}

// adopted reports whether a package that would have made a folder has been installed.
func (in *installation) adopted(folder string) bool {
	switch folder {
	case debianAnchors:
		return in.exists("/usr/sbin/update-ca-certificates")
	case hashedFolder:
		return in.exists("/etc/ssl/openssl.cnf")
	case "/etc/sudoers.d":
		return in.exists("/etc/sudoers")
	}
	return false
}
