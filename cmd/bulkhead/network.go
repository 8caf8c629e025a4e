package main

import (
	"fmt"
	"io"
	"os"

	"github.com/spf13/pflag"

	"github.com/bulkhead-vm/bulkhead"
)

type networkFlags struct {
	allow []string
	file  string
}

func (f *networkFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.allow, "allow", nil, "let the sandbox reach what `rule` names")
	flags.StringVar(&f.file, "policy", "", "read rules from this `file`")
}

// policy returns nil if no flag asks for a network.
func (f *networkFlags) policy() (*bulkhead.Policy, error) {
	if f.allow == nil && f.file == "" {
		return nil, nil
	}
	var p bulkhead.Policy
	if f.file != "" {
		file, err := os.Open(f.file)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		if p, err = bulkhead.ParsePolicy(f.file, file); err != nil {
			return nil, err
		}
	}
	for _, text := range f.allow {
		rule, err := bulkhead.ParseAllow(text)
		if err != nil {
			return nil, err
		}
		p.Allow = append(p.Allow, rule)
	}
	return &p, nil
}

func reportDenials(w io.Writer, denials []bulkhead.Denial) {
	for _, d := range denials {
		fmt.Fprintln(w, "bulkhead: denied:", d)
	}
}
