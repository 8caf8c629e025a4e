package store

import (
	"cmp"
	"fmt"
	"runtime"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// Platform is what a host must be to run a guest. A record that names none is of amd64
// with 4 KiB pages.
type Platform struct {
	// Arch is as Go and OCI spell it.
	Arch string `json:"arch,omitempty"`
	// PageSize is the unit of the layers of its memory.
	PageSize int `json:"page_size,omitempty"`
}

// HostPlatform is that of the guests that this program makes.
var HostPlatform = Platform{runtime.GOARCH, layer.BlockSize}

// Named fills in what a record has left out.
func (p Platform) Named() Platform {
	return Platform{cmp.Or(p.Arch, "amd64"), cmp.Or(p.PageSize, 4096)}
}

// Describe is for errors.
func (p Platform) Describe() string {
	return fmt.Sprintf("%.20q with pages of %d bytes", p.Arch, p.PageSize)
}
