package daemon

import (
	"encoding/base64"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

const (
	// interpreterPort is where E2B's SDKs expect the code interpreter.
	interpreterPort = 49999

	// headerEnvironment has NAME=VALUE entries, joined by NULs, in base64, over as many lines as it takes.
	headerEnvironment = "Bulkhead-Environment"
	// environmentLine is under the 64 KiB that Python's server takes in a header.
	environmentLine = 48 << 10
)

// isInterpreter reports whether a port is the code interpreter's, however it is spelled. That port
// runs any code that it is sent, so it is never public.
func isInterpreter(port string) bool {
	n, err := strconv.ParseUint(port, 10, 16)
	return err == nil && n == interpreterPort
}

// briefInterpreter puts the sandbox's variables, and more, in a request's header. The interpreter
// started before the template's snapshot was taken, and so did not inherit them.
func (b *sandbox) briefInterpreter(header http.Header, more []string) error {
	env, err := b.Environ()
	if err != nil {
		return err
	}
	encoded := base64.StdEncoding.AppendEncode(nil, []byte(strings.Join(slices.Concat(more, env), "\x00")))
	header.Del(headerEnvironment)
	for line := range slices.Chunk(encoded, environmentLine) {
		header.Add(headerEnvironment, string(line))
	}
	return nil
}
