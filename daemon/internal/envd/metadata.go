package envd

import (
	"net/http"
	"strings"

	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
)

// A file's metadata is in its extended attributes, under the names and within the limits that envd has.
const (
	metadataHeader  = "X-Metadata-"
	metadataPrefix  = "user.e2b."
	maxMetadataName = 255 - len(metadataPrefix)
	maxMetadata     = 4096
)

// readMetadata returns what an upload's headers give each of its files, or nil.
func readMetadata(header http.Header) (metadata map[string]string, err error) {
	size := 0
	for full, values := range header {
		name, ok := strings.CutPrefix(full, metadataHeader)
		if !ok || len(values) == 0 {
			continue
		}
		size += len(metadataPrefix) + len(name) + len(values[0])
		switch {
		case name == "" || len(name) > maxMetadataName || size > maxMetadata:
			return nil, rpc.Errorf(rpc.InvalidArgument, "a file's metadata has names of 1 to %d bytes, and %d bytes in all", maxMetadataName, maxMetadata)
		case strings.ContainsFunc(name+values[0], func(c rune) bool { return c < ' ' || c > '~' }):
			return nil, rpc.Errorf(rpc.InvalidArgument, "the metadata %.100q is not printable ASCII", name)
		case metadata == nil:
			metadata = map[string]string{}
		}
		metadata[strings.ToLower(name)] = values[0]
	}
	return metadata, nil
}
