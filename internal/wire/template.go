package wire

import (
	"fmt"
	"unicode/utf8"

	"github.com/bulkhead-vm/bulkhead/api"
)

// Template is a Template with its policy.
type Template struct {
	api.Template
	Policy *Policy `json:"policy,omitempty"`
}

// NewTemplate refuses what would not arrive as it was given.
func NewTemplate(t api.Template) (Template, error) {
	if !utf8.ValidString(t.Start) || !utf8.ValidString(t.Ready) {
		return Template{}, fmt.Errorf("%w template: the daemon's API needs its commands in UTF-8", api.ErrInvalid)
	}
	policy, err := NewPolicy(t.Policy)
	return Template{t, policy}, err
}
