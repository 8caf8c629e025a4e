package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/cmd/internal/cli"
)

func TestParseTemplate(t *testing.T) {
	for text, want := range map[string]bulkhead.Spec{
		"a=image:python:3.13,cpus=2,memory=1G": {Image: "python:3.13", CPUs: 2, Memory: 1 << 30},
		"a=snapshot:b":                         {Snapshot: "b"},
		"a=,disk=1G":                           {Disk: 1 << 30},
	} {
		name, spec, err := parseTemplate(text)
		require.NoError(t, err)
		require.Equal(t, "a", name)
		require.Equal(t, want, spec)
	}
	for _, text := range []string{"", "a", "=image:b", "a=image:", "a=python:3.13", "a=image:b,colour=red", "a=image:b,cpus=x"} {
		_, _, err := parseTemplate(text)
		require.Error(t, err, text)
	}
}

func TestServeTakesTheGuestTimeoutFromTheEnvironment(t *testing.T) {
	t.Setenv("BULKHEAD_GUEST_TIMEOUT", "soon")
	root := cli.NewRootCommand(commands()...)
	root.SetArgs([]string{"serve", "--state", t.TempDir(), "--listen=nowhere"})
	require.ErrorContains(t, root.Execute(), `BULKHEAD_GUEST_TIMEOUT "soon"`)
}

func FuzzParseTemplate(f *testing.F) {
	for _, text := range []string{"a=image:b,memory=1G"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if name, _, err := parseTemplate(text); err == nil {
			require.NotEmpty(t, name)
		}
	})
}
